"""Lists every function of fargpu's libraries with its call class: a table for `fargpu check`, and a page for people."""

import argparse
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

UNSUPPORTED = "unsupported"
CLASSES = {
    "local": "answered on the client",
    "creates": "the client makes the handle; no wait",
    "sets": "changes a library's handle or descriptor; no wait once the library has accepted such a call",
    "destroys": "ends a library's descriptor; likewise",
    "queued": "sent in a batch; no wait",
    "proven": "waits the first time that a shape is seen, and is queued after that",
    "remembered": "waits once for each shape, and is then answered on the client",
    "waits": "a round trip",
    UNSUPPORTED: "resolves, and returns an error when it is called",
}

# The runtime's own functions whose work a driver function of another name does, or none.
RUNTIME_WORK = (
    (r"(Register|Unregister|Push|Pop).*|CreateChannelDesc|RuntimeGetVersion|(Get|PeekAt)LastError", None),
    (r"[GS]etDevice|GetDevice(Count|Properties)|ChooseDevice|SetValidDevices|GetDriverEntryPoint.*", None),
    (r"Memcpy(To|From)Symbol(Async)?", r"cuMemcpy\2"),
    (r"Memset.*", "cuMemsetD8Async"),
    (r"Graph(.*Memcpy.*)(1D|ToSymbol|FromSymbol)", r"cuGraph\1"),
    (r"GraphInstantiate", "cuGraphInstantiateWithFlags"),
    (r"LaunchKernel", "cuLaunchKernel"),
    (r"LaunchKernelExC", "cuLaunchKernelEx"),
    (r"FuncGetAttributes", "cuFuncGetAttribute"),
    (r"GetKernel", "cuLibraryGetKernel"),
    (r"GetFuncBySymbol", "cuKernelGetFunction"),
    (r"GetSymbol(Address|Size)", "cuLibraryGetGlobal"),
    (r"KernelSetAttributeForDevice", "cuKernelSetAttribute"),
    (r"Malloc(Managed|Async|FromPoolAsync)", r"cuMemAlloc\1"),
    (r"FreeAsync", "cuMemFreeAsync"),
)

Classes = dict[str, str]


def exported(nm: str, library: Path) -> dict[str, bool]:
    """Each function, and whether it is weak."""
    listing = subprocess.run([nm, "-D", "--defined-only", library], check=True, capture_output=True, text=True).stdout
    return {name: kind == "W" for kind, name in re.findall(r" ([TW]) (\w+)", listing)}


def base_name(symbol: str) -> str:
    return re.sub(r"(_v\d+)?(_ptds|_ptsz)?$", "", symbol)


def driver_classes(tables: Path, exports: Path) -> Classes:
    """The table has the classes. Which versions of a function are served shows in the generated symbols."""
    by_base: Classes = {}
    text = "".join(table.read_text() for table in tables.glob("*.table"))
    for section, body in re.findall(r"^\[(\w+)\]$(.*?)(?=^\[|\Z)", text, re.MULTILINE | re.DOTALL):
        if section in CLASSES:
            by_base |= dict.fromkeys(re.findall(r"^cu\w+", body, re.MULTILINE), section)
    symbols = re.findall(r'asm\("(\w+)"\);\n.*\{\n(.*)', exports.read_text())
    return {
        symbol: by_base.get(symbol) or by_base[base_name(symbol)] if "return enter" in body else UNSUPPORTED
        for symbol, body in symbols
    }


def runtime_classes(symbols: Iterable[str], exports: Path, driver: Classes) -> Classes:
    """A runtime function has the class of the driver function that does its work, which mostly has its name."""
    by_base = {base_name(symbol): UNSUPPORTED for symbol in driver}
    by_base |= {base_name(symbol): kind for symbol, kind in driver.items() if kind != UNSUPPORTED}
    generated = dict(re.findall(r"^RUNTIME_API [^(]*?(\w+)\(.*\n((?:  .*\n)+)", exports.read_text(), re.MULTILINE))

    def classify(name: str) -> str:
        body = generated.get(name, "")
        if "return unsupported(" in body:
            return UNSUPPORTED
        for pattern, worker in RUNTIME_WORK:
            if match := re.fullmatch(f"(?:__)?cuda(?:{pattern})", name):
                return "local" if worker is None else by_base[match.expand(worker)]
        if called := re.search(r"\((cu[A-Z]\w+)", body):
            return by_base[base_name(called[1])]
        return by_base.get("cu" + name.removeprefix("cuda"), "waits")

    return {symbol: classify(re.sub(r"_pt(sz|ds)$", "", symbol)) for symbol in symbols}


def nvml_classes(symbols: dict[str, bool], queries: Path) -> Classes:
    remote = set(re.findall(r"(?:PLAIN|ARRAY)\((nvml\w+)", queries.read_text()))
    return {
        name: UNSUPPORTED if weak else "waits" if name in remote or name.startswith("nvmlInit") else "local"
        for name, weak in symbols.items()
    }


def page(libraries: dict[str, Classes]) -> str:
    lines = ["# Functions", "", "The build writes this page. Each function has one class:", ""]
    lines += ["| Class | Meaning |", "|---|---|", *(f"| {name} | {meaning} |" for name, meaning in CLASSES.items())]
    lines += ["", "A runtime function has the class of the driver function that does its work.", ""]
    lines += [f"| Library | All | {' | '.join(CLASSES)} |", "|---|" + "---:|" * (len(CLASSES) + 1)]
    for library, functions in libraries.items():
        counts = Counter(functions.values())
        lines.append(f"| `{library}` | {len(functions)} | {' | '.join(str(counts[name]) for name in CLASSES)} |")
    for library, functions in libraries.items():
        lines += ["", f"## {library}", "", "| Function | Class |", "|---|---|"]
        lines += [f"| `{name}` | {kind} |" for name, kind in sorted(functions.items())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nm", default="nm")
    parser.add_argument("--source", type=Path, required=True)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("lists", type=Path, nargs="*", help="other libraries' rows of soname, function and class")
    options = parser.parse_args()
    source, generated, lib = options.source, options.build / "generated", options.build / "lib"

    driver = driver_classes(source / "protocol/tables/driver", generated / "driver_exports.cpp")
    runtime = exported(options.nm, lib / "libcudart.so.13")
    libraries = {
        "libcuda.so.1": driver,
        "libcudart.so.13": runtime_classes(runtime, generated / "runtime_exports.cpp", driver),
        "libnvidia-ml.so.1": nvml_classes(exported(options.nm, lib / "libnvidia-ml.so.1"), source / "protocol/nvml.h"),
    }
    for rows in options.lists:
        for library, name, kind, *_ in (row.split("\t") for row in rows.read_text().splitlines()):
            if kind not in CLASSES:
                raise SystemExit(f"{rows}: {name} has the unknown class {kind}")
            libraries.setdefault(library, {})[name] = kind

    (lib / "fargpu").mkdir(exist_ok=True)
    (lib / "fargpu/functions.tsv").write_text(
        "".join(f"{library}\t{name}\t{kind}\n" for library, each in libraries.items() for name, kind in each.items())
    )
    (options.build / "docs").mkdir(exist_ok=True)
    (options.build / "docs/functions.md").write_text(page(libraries))


if __name__ == "__main__":
    main()
