"""Plans that took long to compile, kept for later processes."""

import contextlib
import functools
import hashlib
import os
import tempfile
import zlib
from pathlib import Path

import torch

from koila import _core

MAX_BYTES = 256 << 20


def path_for(*parts: object) -> Path:
    """A new build of Koila or of torch has other files."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "koila"
    digest = hashlib.sha256(repr((_build(), torch.get_num_threads(), parts)).encode())
    return Path(os.environ.get("KOILA_CACHE_DIR") or cache) / "plans" / digest.hexdigest()


def read(path: Path) -> bytes | None:
    """None if it is missing, or fails zlib's checksum."""
    with contextlib.suppress(OSError, zlib.error):
        saved = zlib.decompress(path.read_bytes())
        path.touch()
        return saved
    return None


def write(path: Path, saved: bytes) -> None:
    """A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
            (draft := Path(folder) / "plan").write_bytes(zlib.compress(saved, 1))
            draft.replace(path)
        total = 0
        for file in sorted(path.parent.iterdir(), key=lambda each: -each.stat().st_mtime):
            total += file.stat().st_size
            if total > MAX_BYTES:
                file.unlink()


@functools.cache
def _build() -> tuple[object, ...]:
    status = Path(_core.FILE).stat()
    return torch.__version__, status.st_size, status.st_mtime_ns
