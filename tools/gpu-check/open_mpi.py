"""Starts MPI ranks on one node, with its own Open MPI or with a copy of Debian's that was packed for it."""

import re
import shutil
import subprocess
from pathlib import Path

from rig import Command

_SYSTEM = Path("/usr/lib/x86_64-linux-gnu/openmpi/lib/openmpi3")
# Networks, file systems, OpenSHMEM and batch systems: ranks on one node need none of them, nor their libraries.
_UNUSED = re.compile(
    r"ucx|ofi|openib|psm|slurm|flux|netlink|monitoring|"
    r"_(io|fs|fbtl|fcoll|sharedfp|osc|spml|scoll|sshmem|memheap|atomic|op|topo)_"
)
_ON_EVERY_NODE = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
# Shared memory and loopback only; as root too, and with more ranks than cores.
_OPTIONS = (
    "--allow-run-as-root --oversubscribe --bind-to none --mca plm isolated --mca pml ob1 --mca btl self,vader "
    "--mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1"
)


def pack(build: Path) -> None:
    module = build / "lib" / "nas" / "libnas_mpi.so"
    mpirun = shutil.which("mpirun")
    if mpirun is None or not module.exists() or not _SYSTEM.is_dir():
        return
    folder = build / "openmpi"
    shutil.copytree(
        _SYSTEM,
        folder / "components",
        ignore=lambda _, names: [name for name in names if _UNUSED.search(name) or not name.startswith("mca_")],
    )
    shutil.copy(mpirun, folder / "mpirun")
    needs = subprocess.run(
        ["ldd", mpirun, module, *folder.glob("components/*")], capture_output=True, text=True, check=True
    )
    for name, path in set(re.findall(r"(\S+) => (/\S+)", needs.stdout)):
        if not _ON_EVERY_NODE.match(name):
            shutil.copy(path, folder / name)


def launcher(build: Path, ranks: int) -> Command | None:
    options = [*_OPTIONS.split(), "-n", str(ranks)]
    folder = build / "openmpi"
    if folder.is_dir():
        return [
            "env",
            f"LD_LIBRARY_PATH={folder}",
            f"OMPI_MCA_mca_base_component_path={folder / 'components'}",
            "PMIX_MCA_pcompress_base_silence_warning=1",
            folder / "mpirun",
            *options,
        ]
    return (
        ["mpirun", *options] if shutil.which("mpirun") and (build / "lib" / "nas" / "libnas_mpi.so").exists() else None
    )
