"""A tensor whose elements are computed when something needs them."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import koila  # for the modules above this one, which work on deferred tensors
from koila._graph.types import TensorType, type_of
from koila._graph.values import Value
from koila._plans.exchange import exchange
from koila._record.cells import Cell, Real, cell_of
from koila._record.state import state

_make = Tensor._make_wrapper_subclass
_forbid_access = torch._C._set_throw_on_mutable_data_ptr


def _reading(name: str) -> Callable[..., Any]:
    """These go round the dispatcher, or run where it is switched off."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(koila._record.evaluate.elements_of(self), name)(*args, **kwargs)

    return method


def _exposing(name: str) -> Callable[..., Any]:
    """These give away the memory, which may then be written."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        plain = koila._record.evaluate.memory_of(self)
        return getattr(_like(plain, self), name)(*args, **kwargs)

    return method


def _like(plain: Tensor, tensor: Tensor) -> Any:
    return plain.detach().requires_grad_() if tensor.requires_grad else plain


class Deferred(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _cell: Cell

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return koila._record.recorder.dispatch(op, types, args, kwargs or {}, False)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        sharded = list(exchange.scopes) if exchange.awaits_backward else []
        if sharded:
            koila._record.global_loss.weigh(self)
        with koila._record.scopes.backward_pass(), contextlib.ExitStack() as stack:
            for scope in sharded:  # a checkpoint runs the model's code again
                stack.enter_context(koila._shards.whole_weights(scope))
            Tensor.backward(self, *args, **kwargs)  # type: ignore[no-untyped-call]

    item, tolist = _reading("item"), _reading("tolist")
    __bool__, __float__, __int__ = _reading("__bool__"), _reading("__float__"), _reading("__int__")
    __index__, __complex__ = _reading("__index__"), _reading("__complex__")
    __format__ = _reading("__format__")
    numpy, __array__ = _exposing("numpy"), _exposing("__array__")
    data_ptr, __dlpack__ = _exposing("data_ptr"), _exposing("__dlpack__")
    untyped_storage, _typed_storage = _exposing("untyped_storage"), _exposing("_typed_storage")
    apply_, map_, map2_ = _exposing("apply_"), _exposing("map_"), _exposing("map2_")

    def as_subclass(self, cls: Any) -> Any:
        """A subclass's `__torch_function__` asks this of each result, which then stays deferred."""
        return self

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        text = repr(koila._record.evaluate.elements_of(self))
        if self.grad_fn is not None:
            return f"{text[:-1]}, grad_fn=<{type(self.grad_fn).__name__}>)"
        return f"{text[:-1]}, requires_grad=True)" if self.requires_grad else text

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _like(koila._record.evaluate.elements_of(self), self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        if not self.is_leaf:
            return Tensor.__deepcopy__(self, memo)  # type: ignore[no-untyped-call]
        return _like(koila._record.evaluate.elements_of(self), self).__deepcopy__(memo)


def defer(value: Value, kind: TensorType) -> Tensor:
    tensor = _make(Deferred, kind[0], kind[1], kind[2], None, kind[3], torch.strided, kind[4])
    _forbid_access(tensor)
    tensor._cell = Cell(value, kind)
    state.log.tensors.append(weakref.ref(tensor))
    return tensor


def stand_in(real: Real) -> Tensor:
    """A deferred tensor that has been computed already."""
    tensor = defer(NO_VALUE, type_of(real.tensor))
    koila._core.attach(tensor, real.tensor, False)
    cell_of(tensor).real = real
    return tensor


NO_VALUE = Value(None, (), None)
