"""bitsandbytes' operators on packed weights, in primitive ones.

The planner then unpacks a weight where it is used, and splits the product like any other.
"""

import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from koila._graph.keys import plain_pytorch
from koila._plans.program import Arguments, NotPlanned, Program, Var

NESTED_BLOCK = 256  # of the scales, where those are packed too


def tensors_inside(weight: Any, depth: int = 3) -> Iterator[Tensor]:
    """A quantised parameter keeps its elements or its scales among its attributes."""
    if type(weight) is nn.Parameter and not vars(weight):
        return
    for each in getattr(weight, "__dict__", {}).values():
        if isinstance(each, Tensor):
            yield each
        if depth > 1 and not isinstance(each, nn.Module):
            yield from tensors_inside(each, depth - 1)


@functools.cache
def _levels(kind: str) -> list[float]:
    library = importlib.import_module("bitsandbytes.functional")
    with plain_pytorch():
        levels: list[float] = library.get_4bit_type(kind, device="cpu").tolist()
    return levels


def _byte_table(p: Program, kind: str) -> Var:
    """For each byte, the levels of its high and its low four bits."""
    positions = p.op("arange", end=16, dtype=torch.int64)
    levels = p.op("full", size=[16], fill_value=0.0, dtype=torch.float32)
    for code, level in enumerate(_levels(kind)):
        chosen = p.op("eq", self=positions, other=code)
        levels = p.op("masked_fill", self=levels, mask=chosen, value=level)
    halves = [
        p.op("expand", self=p.op("view", self=levels, size=shape), size=[16, 16, 1])
        for shape in ([16, 1, 1], [1, 16, 1])
    ]
    return p.op("view", self=p.op("cat", tensors=halves, dim=2), size=[256, 2])


def _unpacked(p: Program, packed: Var, table: Var, scales: Var, block: int, count: int) -> Var:
    """The first `count` elements, in float32."""
    codes = p.cast(p.op("reshape", self=packed, shape=[-1]), torch.int64)
    flat = p.op("view", self=p.op("embedding", weight=table, indices=codes), size=[-1])
    flat = p.op("slice", self=flat, dim=0, start=0, end=count)
    if spare := -count % block:
        flat = p.op("constant_pad_nd", self=flat, pad=[0, spare], value=0.0)
    blocks = p.op("reshape", self=flat, shape=[-1, block])
    scaled = p.op("mul", self=blocks, other=p.op("reshape", self=scales, shape=[-1, 1]))
    return p.op("slice", self=p.op("view", self=scaled, size=[-1]), dim=0, start=0, end=count)


def _eight_bit(p: Program, packed: Var, code: Var, scales: Var, block: int, count: int) -> Var:
    return _unpacked(p, packed, p.op("view", self=code, size=[-1, 1]), scales, block, count)


def _four_bit(p: Program, a: Arguments, packed: Var, scales: Var, shape: list[int]) -> Var:
    """In the type of the call's result."""
    if p.operands[1 if "B" in a else 0].dtype != torch.uint8 or p.dtype is None:
        raise NotPlanned(p.slot)
    table = _byte_table(p, a["quant_type"])
    flat = _unpacked(p, packed, table, scales, a["blocksize"], math.prod(shape))
    return p.op("reshape", self=p.cast(flat, p.dtype), shape=shape)


def _dequantize_blockwise(p: Program, a: Arguments) -> Var:
    kind = p.operands[0]
    flat = _eight_bit(p, a["A"], a["code"], a["absmax"], a["blocksize"], kind.numel)
    return p.op("reshape", self=p.cast(flat, a["dtype"]), shape=kind.shape)


def _dequantize_4bit(p: Program, a: Arguments) -> Var:
    return _four_bit(p, a, a["A"], a["absmax"], a["shape"])


def _gemm_4bit(p: Program, a: Arguments) -> Var:
    scales, block = a["absmax"], a["blocksize"]
    if a["absmax_8bit"] is not None:
        count = -(-math.prod(a["shapeB"]) // block)
        scales = _eight_bit(p, a["absmax_8bit"], a["absmax_code"], scales, NESTED_BLOCK, count)
        scales = p.op("add", self=scales, other=a["absmax_offset"])
    weight = _four_bit(p, a, a["B"], scales, a["shapeB"])
    return p.op("linear", input=a["A"], weight=weight, bias=a["bias"])


RULES = {
    "bitsandbytes::dequantize_blockwise": _dequantize_blockwise,
    "bitsandbytes::dequantize_4bit": _dequantize_4bit,
    "bitsandbytes::gemm_4bit": _gemm_4bit,
}
