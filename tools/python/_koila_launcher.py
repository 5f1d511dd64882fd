"""Finds what is compiled for the installed torch, and starts the wheel's programs.

It stands outside the package, which takes seconds to import.
"""

import importlib.util
import os
import platform
import re
import sys
from pathlib import Path

LIBRARIES = Path(__file__).parent / "koila" / "lib"


def _torch_folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError("Koila needs torch 2.10 or later, and none is installed")
    return Path(spec.origin).parent


def _torch_version() -> str:
    names: dict[str, object] = {}
    exec((_torch_folder() / "version.py").read_text(), names)
    return str(names["__version__"])


def adapter_name(version: str) -> str:
    """The releases of one series share an adapter. A nightly's classes change from day to day."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", version)
    return f"torch-{release[1] if release else version}"


def cannot_serve() -> ImportError:
    names = [each.name.removeprefix("torch-") for each in LIBRARIES.glob("torch-*")]
    return ImportError(
        f"this Koila was built for the standard builds of torch {', '.join(sorted(names))}, and "
        f"cannot serve this torch {_torch_version()}. Upgrade Koila, or build it from its source"
    )


def adapter() -> Path:
    """The folder of the libraries and programs. Raises ImportError if the wheel has none."""
    folder = LIBRARIES / adapter_name(_torch_version())
    if not folder.is_dir():
        raise cannot_serve()
    return folder


def _launch(program: str) -> None:
    try:
        path = adapter() / program
        if sys.argv[1:] == ["doctor"]:
            print(f"Python    {platform.python_version()}, {sys.executable}")
            print(f"torch     {_torch_version()}, {_torch_folder()}", flush=True)
            importlib.import_module("koila")
    except ImportError as error:
        sys.exit(f"{program}: {error}")
    library = _torch_folder() / "lib" / "libtorch_cpu.so"
    folders = filter(None, [str(library.resolve().parent), os.environ.get("LD_LIBRARY_PATH")])
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(folders)}
    os.execve(path, [program, *sys.argv[1:]], environment)


def koilac() -> None:
    _launch("koilac")


def koila() -> None:
    _launch("koila")


if __name__ == "__main__":  # for the build
    print(adapter_name(sys.argv[1] if sys.argv[1:] else _torch_version()), end="")
