"""A program of ATen's operators, in the form of compiler/import/torch/recording.h."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# The numbers of c10::ScalarType.
TYPE_CODES = {
    **{torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4},
    **{torch.float16: 5, torch.float32: 6, torch.float64: 7, torch.bool: 11, torch.bfloat16: 15},
}
# These say where and how a result is stored, and not what it is.
STORAGE_ARGUMENTS = ("device", "layout", "memory_format", "non_blocking", "pin_memory", "generator")

Arguments = dict[str, Any]


class NotPlanned(Exception):
    """The call in this slot of the recording cannot be part of a plan."""

    def __init__(self, slot: int, reason: str = "") -> None:
        super().__init__(reason)
        self.slot = slot


@dataclass(eq=False, slots=True)
class Var:
    """With no number, it is a result that only the call's own backward kernel would read."""

    number: int | None
    slot: int
    op: str = ""  # with `arguments`, the recorded call that made it
    arguments: Arguments | None = None
    trains: bool = False  # it is made from a tensor that requires a gradient


class Program:
    def __init__(self) -> None:
        self.nodes: list[str] = []  # as JSON, which the garbage collector need not walk
        self.source, self.slot = "", 0  # of the nodes that come next
        self.dtype: torch.dtype | None = None  # stands for the default type in them
        self.rank = 0  # of the first result of the call that they are for
        self.operands: Sequence[Any] = ()  # the types of that call's tensors
        self.differentiates = False
        self.attentions: dict[Var | None, Any] = {}  # that are spelled out, by their softmax
        self._count = 0

    def variable(self) -> Var:
        self._count += 1
        return Var(self._count - 1, self.slot)

    def absent(self) -> Var:
        return Var(None, self.slot)

    def op(self, name: str, /, **arguments: Any) -> Var:
        return self._append(name, arguments, None)[0]

    def ops(self, name: str, count: int, /, **arguments: Any) -> list[Var]:
        return self._append(name, arguments, count)

    def size(self, x: Var, dim: int) -> Var:
        return self.op("size", self=x, dim=dim)

    def cast(self, x: Var, dtype: torch.dtype) -> Var:
        return self.op("_to_copy", self=x, dtype=dtype)

    def marked(self, inputs: Sequence[Var]) -> list[Var]:
        """No pass looks through these, so each stays what a gradient can be taken by."""
        return [self.op("koila::variable", self=x, position=i) for i, x in enumerate(inputs)]

    def vjp(
        self, function: Callable[..., Any], inputs: Sequence[Var], gradients: Sequence[Var | None]
    ) -> list[Var]:
        """By Koila's own gradient rules. The compiler merges the forward part with its twin."""
        variables = self.marked(inputs)
        made = function(*variables)
        results = made if isinstance(made, list) else [made]
        pairs = [(y, g) for y, g in zip(results, gradients, strict=False) if g is not None]
        return self.ops(
            "koila::pullback",
            len(inputs),
            results=[y for y, _ in pairs],
            gradients=[g for _, g in pairs],
            variables=variables,
        )

    def _append(self, name: str, arguments: Arguments, count: int | None) -> list[Var]:
        encoded = [[k, encode(v)] for k, v in arguments.items() if k not in STORAGE_ARGUMENTS]
        results = [self.variable() for _ in range(1 if count is None else count)]
        floating = self.dtype is not None and self.dtype.is_floating_point
        node = [
            name if "::" in name else f"aten::{name}",
            self.source,
            encoded,
            [result.number for result in results],
            count is not None,
            encode(self.dtype) if floating else None,
        ]
        self.nodes.append(json.dumps(node))
        return results


def encode(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, Var):
        if value.number is None:
            raise NotPlanned(value.slot)
        return {"variable": value.number}
    if isinstance(value, list | tuple):
        return [encode(each) for each in value]
    if isinstance(value, float):  # JSON has no infinity
        return {"float": value.hex()}
    return TYPE_CODES[value] if isinstance(value, torch.dtype) else value
