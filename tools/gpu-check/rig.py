"""What the checks run, and the rows that they give."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

BUILD = Path(__file__).resolve().parents[2] / "build"
PACKED = BUILD / "gpu-check"


@dataclass(frozen=True)
class Row:
    name: str
    # "ok", "MISS" for a goal of speed or memory, "FAIL" for a wrong result, or "-" for a figure with no goal.
    result: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name:<34} {self.result:<5} {self.detail}"


def goal(name: str, met: bool, detail: str) -> Row:
    return Row(name, "ok" if met else "MISS", detail)


@dataclass(frozen=True)
class Rig:
    build: Path
    # With no GPU there is no local run to compare with, and benchmarks use the emulator's idle mode.
    emulated: bool
    reference: Path | None

    @property
    def places(self) -> list[str]:
        return ["tcp", "shm"] if self.emulated else ["local", "tcp", "shm"]

    def program(self, name: str) -> Path:
        return self.build / "tests" / "bin" / name

    def launcher(self, place: str) -> list[str | Path]:
        if place == "local":
            return []
        gpus = "--emulate" if self.emulated else "--local"
        return [self.build / "bin" / "fargpu", "run", gpus, "--transport", place, "--"]


def run(command: Command, seconds: int, variables: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """A command that runs out of time ends with status 124."""
    timed = ["timeout", "--kill-after=2", str(seconds), *command]
    return subprocess.run(timed, capture_output=True, text=True, env={**os.environ, **(variables or {})}, check=False)


def last_words(outcome: subprocess.CompletedProcess[str]) -> str:
    lines = (outcome.stdout + outcome.stderr).strip().splitlines()
    return f"status {outcome.returncode}: {lines[-1] if lines else 'no output'}"


def find_build() -> Path:
    return BUILD if (BUILD / "bin").is_dir() else PACKED


def has_gpu() -> bool:
    return run(["nvidia-smi", "--list-gpus"], 30).stdout.startswith("GPU")
