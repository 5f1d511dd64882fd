"""A small member of each of timm's families."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import timm
import torch
from verdicts import Candidate, without_repeats

FAMILIES = timm.list_modules()
SIZES = ["test", "zepto", "atto", "femto", "pico", "nano", "xxs", "xxt", "tiny", "_ti", "xs"]
SIZES += ["mini", "small", "_t", "_s", "", "medium", "base", "large", "huge", "giant"]


def candidates(family: str) -> Iterator[Candidate]:
    name = min(timm.list_models(module=family), key=_size)
    for side, options in ((64, {"img_size": 64}), (64, {}), (96, {}), (None, {})):
        yield functools.partial(_build, name, side, options, True)
    yield functools.partial(_build, name, None, {}, False)


def _size(name: str) -> tuple[int, list[int], int]:
    """By its name: to count weights would take longer than the sweep."""
    words = [word for word in SIZES if word and word in name] or [""]
    return SIZES.index(words[0]), [int(each) for each in re.findall(r"\d+", name)], len(name)


def _build(name: str, side: int | None, options: dict[str, int], shallow: bool) -> Any:
    model = timm.create_model(name, num_classes=10, **options)
    images = torch.randn((3, 3, side, side) if side else (2, *model.default_cfg["input_size"]))
    return without_repeats(model) if shallow else model, (images,)
