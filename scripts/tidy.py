"""Runs clang-tidy on the translation units that hold some files, unless they have passed before.

A unit is one of the build's batches, so its headers are parsed once. A pass is remembered by a
digest of the unit's files, the project's headers that they reach, its flags and the tools. Run this
from the project's root, with CXX set to the build's compiler.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path.cwd()
INCLUDE_FOLDERS = [ROOT, ROOT / "runtime/include", ROOT / "tools/driver/include"]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)
# Besides a unit's own inputs: the checks, and the version of PyPI's torch.
SETTINGS = [Path(__file__), ROOT / ".clang-tidy", Path(__file__).with_name("pip-environment")]


@cache
def includes_of(file: Path) -> list[Path]:
    names = INCLUDE.findall(file.read_text())
    places = [folder / name for name in names for folder in [file.parent, *INCLUDE_FOLDERS]]
    return [place.resolve() for place in places if place.is_file()]


@dataclass
class Unit:
    file: Path
    flags: list[str]

    def inputs(self) -> list[Path]:
        found = [self.file]
        for file in found:
            found += [one for one in dict.fromkeys(includes_of(file)) if one not in found]
        return found

    def digest(self, tools: str) -> str:
        # The root is left out, so that another clone finds the same passes.
        parts = [tools, *self.flags, *(f"{file}\n{file.read_text()}" for file in self.inputs())]
        return hashlib.sha256("\0".join(parts).replace(str(ROOT), "").encode()).hexdigest()


def output_of(*command: str) -> str:
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def system_flags() -> list[str]:
    """clang does not know where g++ looks for headers. g++'s own intrinsics are of no use to it."""
    search = output_of(os.environ["CXX"], "-E", "-v", "-x", "c++", os.devnull)
    folders = search.split("#include <...> search starts here:")[1].split("End of")[0].split()
    usable = [folder for folder in folders if not Path(folder, "stdarg.h").exists()]
    return ["-nostdlibinc", *(f"-isystem{folder}" for folder in usable)]


def units_of(build: Path) -> list[Unit]:
    system = system_flags()
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        # clang lacks g++'s -fno-tree options.
        flags = [word for word in words[1 : words.index("-o")] if not word.startswith("-fno-tree")]
        units.append(Unit(Path(entry["file"]).resolve(), flags + system))
    return units


def tools() -> str:
    """conda has a file for each package, whose name has the version and the build."""
    packages = sorted(path.name for path in Path(sys.prefix, "conda-meta").glob("*.json"))
    settings = [path.read_text() for path in SETTINGS]
    return "\0".join([output_of("clang-tidy", "--version").splitlines()[1], *packages, *settings])


def unused_aliases(file: Path) -> list[str]:
    """misc-unused-alias-decls reads only a unit's own file, and so none in a batch."""
    text = file.read_text()
    names = re.findall(r"^\s*namespace (\w+) =", text, re.MULTILINE)
    unused = [name for name in names if not re.search(rf"\b{name}::", text)]
    return [f"{file}: the namespace alias {name} is unused\n" for name in unused]


def passes(unit: Unit, mark: Path) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", str(unit.file), "--"]
    done = subprocess.run(command + unit.flags, capture_output=True, text=True)
    findings = [done.stdout + done.stderr] if done.returncode != 0 else []
    for file in unit.inputs():
        findings += unused_aliases(file) if file.suffix == ".cpp" else []
    print("".join(findings), end="", flush=True)
    if not findings:
        mark.touch()
    return not findings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="sources or headers")
    parser.add_argument("--passed", type=Path, required=True, help="the folder of earlier passes")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    files = {file.resolve() for file in arguments.files}
    units = [unit for unit in units_of(arguments.build) if files.intersection(unit.inputs())]
    unbuilt = files.difference(*(unit.inputs() for unit in units))
    if unbuilt := {file for file in unbuilt if file.suffix == ".cpp"}:
        sys.exit(f"{arguments.build} does not compile " + ", ".join(map(str, sorted(unbuilt))))

    arguments.passed.mkdir(parents=True, exist_ok=True)
    versions = tools()
    marks = {arguments.passed / unit.digest(versions): unit for unit in units}
    due = {mark: unit for mark, unit in marks.items() if not mark.exists()}
    print(f"clang-tidy: {len(due)} of {len(marks)} units have not passed before", flush=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(passes, due.values(), due))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
