"""Benchmarks: fargpu beside the local GPU and bare TCP, in one run."""

import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rig import Command, Daemon, Figures, Rig, Row, daemon, figures_of, goal

_COPIES = [f"{memory}_{way}" for memory in ("pinned", "pageable") for way in ("up", "down")]
_ROUNDS = 3
_IDLE_SECONDS = 2
_MIB = 1 << 20


def _by_turns(commands: dict[str, list[Command]]) -> dict[str, Figures]:
    """The median of a few rounds. Taking turns spreads the machine's noise over all of them."""
    rounds = [
        {name: {k: v for part in parts for k, v in figures_of(part).items()} for name, parts in commands.items()}
        for _ in range(_ROUNDS)
    ]
    return {
        name: {key: statistics.median(one[name][key] for one in rounds) for key in rounds[0][name]} for name in commands
    }


def _over_tcp(tcp: Figures, link: Figures, local: Figures | None) -> Iterator[Row]:
    yield goal("queued launch, tcp", tcp["queued_launch_ns"] <= 150, f"{tcp['queued_launch_ns']:.0f} ns; goal 150")
    burst = f"{tcp['launch_in_burst_us']:.2f} us"
    if local is None:
        yield Row("launch in a burst, tcp", "-", burst)
    else:
        met = tcp["launch_in_burst_us"] <= local["launch_in_burst_us"]
        yield goal("launch in a burst, tcp", met, f"{burst}; local {local['launch_in_burst_us']:.2f}")

    own = local["launch_and_wait_us"] if local else 0.0
    limit = own + 1.25 * link["round_trip_us"]
    detail = f"{tcp['launch_and_wait_us']:.1f} us; goal {limit:.1f} = {own:.1f} + 1.25 x {link['round_trip_us']:.1f}"
    yield goal("launch and wait, tcp", tcp["launch_and_wait_us"] <= limit, detail)

    for copy in _COPIES:
        rate, way = tcp[f"{copy}_gb_s"], copy.partition("_")[2]
        bound = min(link[f"{way}_gb_s"], local[f"pinned_{way}_gb_s"] if local else float("inf"))
        detail = f"{rate:.2f} GB/s, {rate / bound:.1%} of {bound:.2f}; goal 98.5%"
        yield goal(f"256 MiB {copy.replace('_', ' ')}, tcp", rate >= 0.985 * bound, detail)


def _over_shm(shm: Figures, local: Figures | None) -> Iterator[Row]:
    wait = f"{shm['launch_and_wait_us']:.1f} us"
    if local is None:
        yield Row("launch and wait, shm", "-", wait)
        return
    met = shm["launch_and_wait_us"] <= local["launch_and_wait_us"] + 3
    yield goal("launch and wait, shm", met, f"{wait}; goal {local['launch_and_wait_us']:.1f} + 3")
    for copy in _COPIES:
        rate, bound = shm[f"{copy}_gb_s"], local[f"{copy}_gb_s"]
        share = 0.985 if copy.startswith("pinned") else 1.0
        detail = f"{rate:.2f} GB/s, {rate / bound:.1%} of local; goal {share:.1%}"
        yield goal(f"256 MiB {copy.replace('_', ' ')}, shm", rate >= share * bound, detail)


def _beside_pinned(place: str, figures: Figures) -> Iterator[Row]:
    for name, unit in (("queued_launch", "ns"), ("launch_and_wait", "us")):
        alone, beside = figures[f"{name}_alone_{unit}"], figures[f"{name}_beside_{unit}"]
        detail = f"{beside:.1f} {unit}; without it {alone:.1f}; goal within 10%"
        yield goal(f"{name.replace('_', ' ')} beside 1 GiB pinned, {place}", beside <= 1.1 * alone, detail)


def _link_costs(tcp: Figures, bare: Figures, tls: Figures) -> Iterator[Row]:
    """What the readiness to resume costs, which is on by default, and what TLS does, which is off on loopback."""
    for name in ("queued_launch_ns", "launch_in_burst_us", "launch_and_wait_us", *(f"{copy}_gb_s" for copy in _COPIES)):
        cost = (bare[name] / tcp[name] if name.endswith("_gb_s") else tcp[name] / bare[name]) - 1
        detail = f"{cost:+.1%}: {tcp[name]:.2f}, and {bare[name]:.2f} without; goal 2%. With TLS {tls[name]:.2f}"
        yield goal(f"resume, {name}", cost < 0.02, detail)


def calls_and_copies(rig: Rig) -> Iterator[Row]:
    commands: dict[str, list[Command]] = {"link": [[rig.program("bare_tcp")]]}
    for place in rig.places:
        commands[place] = [[*rig.launcher(place), rig.program("costs"), part] for part in ("calls", "pinned", "copies")]
    for name, setting in (("bare", "FARGPU_RESUME=no"), ("tls", "FARGPU_TLS=always")):
        commands[name] = [["env", setting, *part] for part in commands["tcp"] if part[-1] != "pinned"]
    figures = _by_turns(commands)
    yield from _over_tcp(figures["tcp"], figures["link"], figures.get("local"))
    yield from _over_shm(figures["shm"], figures.get("local"))
    for place in ("tcp", "shm"):
        yield from _beside_pinned(place, figures[place])
    yield from _link_costs(figures["tcp"], figures["bare"], figures["tls"])


def reference_programs(rig: Rig) -> Iterator[Row]:
    if rig.reference is None:
        return
    with tempfile.TemporaryDirectory() as folder:
        source = rig.reference / "bench"
        subprocess.run(["g++", "-O2", "-pthread", source / "link_limit.cpp", "-o", f"{folder}/link"], check=True)
        yield from (Row(name, "-", f"{value:g}") for name, value in figures_of([f"{folder}/link"]).items())
        if rig.emulated:  # micro.cu checks its data, which the emulator's idle mode does not move.
            return
        subprocess.run(["nvcc", "-O2", source / "micro.cu", "-o", f"{folder}/micro"], check=True)
        micro = {place: figures_of([*rig.launcher(place), f"{folder}/micro"]) for place in rig.places}
    for name in micro["local"]:
        yield Row(name, "-", "; ".join(f"{place} {figures[name]:g}" for place, figures in micro.items()))


def _resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / _MIB


def _status(pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat from the state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _cpu_ms(pid: int) -> float:
    return sum(map(int, _status(pid)[11:13])) * 1000 / os.sysconf("SC_CLK_TCK")


def _watch(client: subprocess.Popen[str], served: Daemon) -> Iterator[Row]:
    assert client.stdin and client.stdout
    if not client.stdout.readline():
        raise RuntimeError("costs endure ended early")
    pids = {"client": client.pid, "worker": int(re.findall(r"worker (\d+) serves", "".join(served.log))[0])}
    sizes = [{name: _resident_mib(pid) for name, pid in pids.items()}]
    for _ in range(2):
        print(file=client.stdin, flush=True)
        client.stdout.readline()
        sizes.append({name: _resident_mib(pid) for name, pid in pids.items()})

    growth = {name: sizes[1][name] - sizes[0][name] for name in pids}
    detail = ", ".join(f"{name} {grown:+.1f} MiB" for name, grown in growth.items())
    yield goal("memory over ten million calls", max(growth.values()) < 8, detail)
    staged = sizes[2]["worker"] - sizes[1]["worker"]
    yield goal("worker memory, 2 GiB copies", staged < 256, f"{staged:+.0f} MiB, to {sizes[2]['worker']:.0f} MiB")

    time.sleep(0.2)
    before = {name: _cpu_ms(pid) for name, pid in pids.items()}
    time.sleep(_IDLE_SECONDS)
    used = {name: _cpu_ms(pid) - before[name] for name, pid in pids.items()}
    detail = ", ".join(f"{name} {ms:.0f} ms" for name, ms in used.items())
    yield goal(f"CPU in {_IDLE_SECONDS} idle seconds", max(used.values()) <= 10, detail)


def endurance(rig: Rig) -> Iterator[Row]:
    with daemon(rig, idle=True) as served:
        command = [*rig.client_of(served.address), "--", rig.program("costs"), "endure"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
            yield from _watch(client, served)
