"""What stands behind a deferred tensor: its value, which a write replaces, and its aliases."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from koila._graph.strides import in_memory_order, read_view, write_view
from koila._graph.types import TensorType
from koila._graph.values import TRAINING, Value, emit, next_order
from koila._record.state import state

current_task = torch._C._current_graph_task_id


class Real(NamedTuple):
    """The plain tensor that a deferred one stands for, once it has been computed."""

    tensor: Tensor
    scope: Any
    joins: bool  # work on it is recorded, also outside a fitted module
    lasting: bool = False  # and stays so after the step
    whole: Tensor | None = None  # that it is a view of
    batch_axis: int | None = 0  # of that


class Storage:
    """The elements that a tensor shares with its views, in the order in which they lie."""

    __slots__ = ("contents", "tensors", "version")

    def __init__(self, contents: Value) -> None:
        self.contents, self.version = contents, 0
        self.tensors: list[weakref.ref[Tensor]] = []


class Cell:
    storage: Storage | None = None  # until it has a view
    version = 0  # of the storage, when `value` was read from it
    real: Real | None = None
    involutions: tuple[OpOverload, ...] = ()  # a view may be conjugated or negated
    wanted: bool | None = None  # after the step; by default, if it fits
    name = ""  # of an output that koila.fit's `outputs` leaves out

    def __init__(self, value: Value, kind: TensorType) -> None:
        self.value, self.type = value, kind
        self.task, self.order = current_task(), next_order()

    def read(self) -> Value:
        storage = self.storage
        if storage is not None and storage.version != self.version:
            self.value = self._flipped(read_view(storage.contents, self.type))
            self.version = storage.version
        return self.value

    def write(self, value: Value) -> None:
        if (storage := self.storage) is not None:
            storage.contents = write_view(storage.contents, self.type, self._flipped(value))
            self.version = storage.version = storage.version + 1
        self.value = value

    def contents(self) -> Value:
        if self.storage is None:
            return in_memory_order(self.value, self.type)
        return self.storage.contents

    def _flipped(self, value: Value) -> Value:
        for op in self.involutions:
            value = emit(op, value)
        return value


def cell_of(tensor: Any) -> Cell:
    cell: Cell = tensor._cell
    return cell


def storage_for(tensor: Tensor) -> Storage:
    cell = cell_of(tensor)
    if cell.storage is None:
        cell.storage = Storage(cell.contents())
        cell.storage.tensors.append(weakref.ref(tensor))
    return cell.storage


def is_training(tensor: Tensor) -> bool:
    return tensor.requires_grad or bool(cell_of(tensor).value.flags & TRAINING)


def living() -> tuple[list[Tensor], list[Tensor]]:
    """This thread's deferred tensors that Python refers to, and those that only autograd does."""
    held: list[Tensor] = []
    saved: list[Tensor] = []
    references = []
    for reference in state.log.tensors:
        tensor = reference()
        if tensor is None or (cell := tensor.__dict__.get("_cell")) is None:
            continue
        if cell.real is not None and not cell.real.joins:
            continue  # its step is over
        references.append(reference)
        # This frame has two references. C++ has one while it refers to the tensor at all.
        ours = 2 + (tensor._use_count() > 1)
        (held if sys.getrefcount(tensor) > ours else saved).append(tensor)
    state.log.tensors = references
    return held, saved


def unrun(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if cell_of(tensor).real is None]
