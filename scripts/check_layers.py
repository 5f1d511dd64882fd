"""Checks that includes point down the layers, and that no type is defined twice.

Usage: python scripts/check_layers.py [ROOT]
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# From the lowest. A file may include its own layer and those before it.
LAYERS = [
    "runtime/support",
    "runtime/shape",
    "runtime/io",
    "runtime/plan",
    "runtime/cost",
    "runtime/kernels",
    "runtime/memory",
    "runtime/collectives",
    "runtime/execute",
    "runtime/distributed",
    "runtime/api",
    "compiler/ir",
    "compiler/ops",
    "compiler/import",
    "passes/transform",
    "passes/lower",
    "passes/schedule",
    "passes/partition",
    "passes/pipeline",
    "tools/driver",
    "tools/koilac",
    "tools/koila",
    "tools/python",
]
# These see only the public headers and the driver's.
FRONT_ENDS = ["tools/koilac", "tools/koila", "tools/python"]
# Folders of one layer that may not include each other.
SIBLINGS = [
    {"runtime/kernels/cpu", "runtime/kernels/cuda"},
    {"compiler/import/onnx", "compiler/import/torch"},
]
# The installed headers lie together, and each belongs to the layer that implements it.
PUBLIC = {
    "koila/error.h": "runtime/support",
    "koila/budget.h": "runtime/memory",
    "koila/types.h": "runtime/execute",
    "koila/runner.h": "runtime/api",
    "koila/distributed.h": "runtime/api",
    "koila/spill.h": "runtime/api",
    "koila/compiler.h": "tools/driver",
}
FOLDERS = ("runtime", "compiler", "passes", "tools")

INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)', re.MULTILINE)
# clang-format starts what stands in a namespace in the first column, and names it at its end.
NAMESPACE = re.compile(r"namespace ?([\w:]*) \{$")
TYPE = re.compile(
    r"(?:struct|class|union|enum(?: class)?) (?:alignas\(.*\) |\[\[\w+\]\] )?(\w+)(?: final)? [:{]"
    r"|using (\w+) ="
)


def is_in(path: str, folder: str) -> bool:
    return path.startswith((folder + "/", folder + "."))


def layer_of(path: str) -> str | None:
    public = path.rpartition("/include/")[2]
    if public.startswith("koila/"):
        return PUBLIC.get(public)
    return next((layer for layer in LAYERS if is_in(path, layer)), None)


def include_problem(path: str, layer: str, header: str) -> str | None:
    other = layer_of(header)
    if other is None or ".." in header:
        return "which is not the path of a layer's header from the root"
    if LAYERS.index(other) > LAYERS.index(layer):
        return f"but {other} is above {layer}"
    if layer in FRONT_ENDS and header not in PUBLIC and other not in (layer, "tools/driver"):
        return "which is neither public nor the driver's"
    for folders in SIBLINGS:
        if all(is_in(path, folder) != is_in(header, folder) for folder in folders):
            return "but " + " and ".join(sorted(folders)) + " are independent"
    return None


def include_problems(path: str, text: str) -> Iterator[str]:
    layer = layer_of(path)
    if layer is None:
        yield f"{path} is in no layer"
        return
    for bracket, header in INCLUDE.findall(text):
        is_ours = bracket == '"' or header.split("/")[0] in (*FOLDERS, "koila", "tests")
        is_generated = header.endswith(".inc")
        if is_ours and not is_generated and (problem := include_problem(path, layer, header)):
            yield f"{path} includes {header}, {problem}"


def types_in(text: str) -> Iterator[tuple[str, bool]]:
    """Each type and alias that stands in a namespace, and whether it is the file's own."""
    scopes: list[str] = []
    for line in text.splitlines():
        if opened := NAMESPACE.match(line):
            scopes.append(opened[1])
        elif line.startswith("}  // namespace"):
            del scopes[-1:]
        elif found := TYPE.match(line):
            yield "::".join([*filter(None, scopes), found[1] or found[2]]), "" in scopes


def type_problems(sources: dict[str, str]) -> Iterator[str]:
    """Two files may each have a type of their own by one name, if it hides no other."""
    places: dict[str, dict[str, bool]] = defaultdict(dict)
    for path, text in sources.items():
        for name, is_local in types_in(text):
            places[name][path] = is_local
    for name, paths in places.items():
        if len(paths) > 1 and not all(paths.values()):
            yield f"{name} is defined in " + " and in ".join(paths)


def main(root: Path) -> None:
    sources = {
        path.relative_to(root).as_posix(): path.read_text()
        for folder in FOLDERS
        for path in sorted((root / folder).rglob("*"))
        if path.suffix in (".h", ".cpp")
    }
    problems = [one for path, text in sources.items() for one in include_problems(path, text)]
    problems += type_problems(sources)
    if problems or not sources:
        sys.exit("\n".join(problems) or f"{root} has no sources")
    print(f"{len(sources)} files keep to their {len(LAYERS)} layers.")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1])
