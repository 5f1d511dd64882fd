"""Values, which never change. Each refers to those that it is made from, so the dead are freed."""

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from koila._graph.calls import Call
from koila._graph.types import TensorType

# What lies behind a value.
COSTLY = 1  # a product, so it is worth keeping
TRAINING = 2  # a tensor that requires a gradient, so a backward pass may follow

MAX_CALLS = 8192  # about 8 MiB
NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")

Place = tuple[CodeType, int]
Reader = Callable[[Tensor], tuple["Value", TensorType]]

next_order = itertools.count().__next__
_calls: dict[tuple[Any, ...], Call] = {}
_places: dict[int, Place | None] = {}  # by the number of autograd's node


class Value:
    """The result of `call` on `inputs`. One of several results has their tuple as its input."""

    __slots__ = (
        *("call", "inputs", "type", "flags", "scope", "order"),
        *("index", "place", "tensor", "pinned", "__weakref__"),
    )

    def __init__(
        self,
        call: Call | None,
        inputs: Sequence["Value"],
        kind: Any,
        flags: int = 0,
        scope: Any = None,
    ) -> None:
        self.call, self.inputs, self.flags, self.scope = call, inputs, flags, scope
        self.type: TensorType = kind
        self.order = next_order()
        self.index = 0  # in the tuple
        self.place: Place | None = None
        self.tensor: Any = None  # once it has been computed, and while it is kept
        self.pinned = False  # it stays kept, since computing it again could give other bits


class Item(Value):
    __slots__ = ()


def find_call(
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    read: Reader | None = None,
    seeded: bool = False,
) -> tuple[Call, list[Value]]:
    """Operands are values, or tensors that `read` gives the values of."""
    key: list[Any] = [id(op), torch.get_default_dtype(), seeded]
    inputs: list[Value] = []
    _encode(args, key, inputs, read)
    if kwargs:
        key += kwargs
        _encode(kwargs.values(), key, inputs, read)
    frozen = tuple(key)
    call = _calls.get(frozen)
    if call is None:
        types = (each for each in key if type(each) is TensorType)
        positional = _with_types(list(args), types)
        named = {name: _with_types(each, types) for name, each in kwargs.items()}
        if len(_calls) >= MAX_CALLS:
            _calls.clear()
        call = _calls[frozen] = Call(op, positional, named, seeded)
    return call, inputs


def apply(call: Call, inputs: list[Value], scope: Any = None, flags: int = 0) -> Value:
    for each in inputs:
        flags |= each.flags
        scope = scope or each.scope
    if call.is_product or call.whole:
        flags |= COSTLY
    value = Value(call, inputs, call.results[0] if call.single else None, flags, scope)
    if call.can_fail:
        value.place = users_place()
    return value


def items_of(value: Value) -> list[Value | None]:
    assert value.call is not None
    items: list[Value | None] = []
    for index, kind in enumerate(value.call.results):
        items.append(item := kind and Item(None, (value,), kind, value.flags, value.scope))
        if item:
            item.index = index
    return items


def emit(op: OpOverload, *args: Any, **kwargs: Any) -> Value:
    """Records a call that has one result."""
    call, inputs = find_call(op, args, kwargs)
    if call.failure is not None:
        raise call.failure
    return apply(call, inputs)


def full(kind: TensorType, number: Any) -> Value:
    shape = list(kind.shape)
    return emit(torch.ops.aten.full.default, shape, number, dtype=kind.dtype, device=kind.device)


def converted(value: Value, kind: TensorType) -> Value:
    """With that element type and device, and broadcast to that shape."""
    if value.type.dtype != kind.dtype or value.type.device != kind.device:
        value = emit(torch.ops.aten._to_copy.default, value, dtype=kind.dtype, device=kind.device)
    if len(value.type.shape) > len(kind.shape):  # as copy_ allows, for leading sizes of 1
        rest = value.type.shape[len(value.type.shape) - len(kind.shape) :]
        value = emit(torch.ops.aten.reshape.default, value, list(rest))
    if value.type.shape != kind.shape:
        value = emit(torch.ops.aten.expand.default, value, list(kind.shape))
    return value


def users_place() -> Place | None:
    """In a backward pass, it is the line of the forward call, if that could fail too."""
    if (node := torch._C._current_autograd_node()) is not None:
        return _places.get(node._sequence_nr())
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_filename.startswith(NOT_THE_USERS):
        if frame.f_globals.get("__name__") == "__main__":
            break
        frame = frame.f_back
    place = None if frame is None else (frame.f_code, frame.f_lineno)
    if len(_places) >= MAX_CALLS:
        _places.clear()
    _places.setdefault(torch._C._autograd._get_sequence_nr() - 1, place)
    return place


def _encode(args: Any, key: list[Any], inputs: list[Value], read: Any) -> None:
    for arg in args:
        kind = type(arg)
        if kind is int or arg is None:
            key.append(arg)
        elif isinstance(arg, Value):
            inputs.append(arg)
            key.append(arg.type)
        elif isinstance(arg, Tensor):
            value, layout = read(arg)
            inputs.append(value)
            key.append(layout)
        elif kind is list or kind is tuple:
            if arg and type(arg[0]) is int:
                key.append(tuple(arg))
            else:
                key.append((list, len(arg)))
                _encode(arg, key, inputs, read)
        else:  # True, 1 and 1.0 are equal, and so are 0.0 and -0.0
            key.append(repr(arg) if kind is float or kind is bool or kind is complex else arg)


def _with_types(arg: Any, types: Any) -> Any:
    if isinstance(arg, Value | Tensor):
        return next(types)
    return [_with_types(each, types) for each in arg] if isinstance(arg, list | tuple) else arg
