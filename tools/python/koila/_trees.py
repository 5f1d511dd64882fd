"""Names the tensors in arguments and results."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

MAX_DEPTH = 4
MAX_ITEMS = 4096  # of one container


def named_tensors(value: object, name: str, depth: int = 0) -> dict[str, Tensor]:
    """Keys at the top name them alone, as in "logits". Others follow a dot, as in "output.0"."""
    if isinstance(value, Tensor):
        return {name: value}
    found: dict[str, Tensor] = {}
    for key, part in _parts_of(value).items() if depth < MAX_DEPTH else ():
        own = key if depth == 0 and isinstance(key, str) else f"{name}.{key}"
        found |= named_tensors(part, own, depth + 1)
    return found


def _parts_of(value: object) -> Mapping[Any, object]:
    if isinstance(value, Mapping):
        return value if len(value) <= MAX_ITEMS else {}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(MAX_ITEMS)), value, strict=False))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}
