"""The value of any tensor that a recorded call reads or writes, deferred or plain."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import koila  # for the modules above this one, which run what is recorded
from koila._graph.calls import is_dense_tensor
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf, address_of, leaf_for, storage_of
from koila._graph.types import TensorType, type_of
from koila._graph.values import TRAINING, Value, converted, full
from koila._record.deferred import Deferred
from koila._record.state import state
from koila._record.watch import Watched, watch

is_grad_enabled = torch.is_grad_enabled


class NotRecordable(Exception):
    """The call must run at once."""


def read(tensor: Tensor) -> tuple[Value, TensorType]:
    if type(tensor) is Deferred and (cell := tensor._cell).real is None:
        storage = cell.storage
        value = cell.value if storage is None or storage.version == cell.version else cell.read()
        if not value.flags & TRAINING and tensor.requires_grad and is_grad_enabled():
            state.flags |= TRAINING
        return value, cell.type
    with torch._C.DisableTorchFunction():
        if tensor.requires_grad:
            state.flags |= TRAINING if is_grad_enabled() else 0
            if type(tensor) is not Deferred and (is_grad_enabled() or _in_autograd_function()):
                leaf, view = _leaf_of(tensor)
                _mark_boundary(tensor, leaf)
                return (leaf.read(view) if leaf else full(view, 0)), view
        leaf, view = _leaf_of(tensor)
        return (leaf.read(view) if leaf else full(view, 0)), view


def value_of(tensor: Tensor) -> Value:
    return read(tensor)[0]


def write(tensor: Tensor, value: Value) -> None:
    if is_unrun(tensor):
        cell = tensor._cell  # type: ignore[attr-defined]
        if 0 not in cell.type.shape:
            cell.write(converted(value, cell.type))
        return
    with torch._C.DisableTorchFunction():
        leaf, view = _leaf_of(tensor)
        if leaf is None:
            return
        assert leaf.storage is not None
        value = converted(value, view)
        for other in leaf.storage.leaves():  # they may overlap it, and share its version
            if other is not leaf:
                other.set_aside()
        leaf.write(view, value)
        state.log.writes[leaf] = None
        for alias in (tensor, leaf.origin, tensor._base) if type(tensor) is not Deferred else ():
            if alias is not None:
                watch(alias, leaf.storage)


def scope_among(values: Iterable[Any]) -> Any:
    cells = [each._cell for each in values if type(each) is Deferred]
    scopes = (cell.real.scope if cell.real else cell.value.scope for cell in cells)
    return state.scope or next(filter(None, scopes), None)


def is_unrun(tensor: Any) -> bool:
    return type(tensor) is Deferred and tensor._cell.real is None


def plain_of(tensor: Any) -> Any:
    """Of a tensor that has been computed."""
    return tensor._cell.real.tensor if type(tensor) is Deferred else tensor  # type: ignore[union-attr]


def has_pending_write(tensor: Tensor) -> bool:
    storage = storage_of(plain_of(tensor)) if is_dense_tensor(tensor) else None
    return storage is not None and storage.written() is not None


def declare_argument(tensor: Tensor, name: str, batch_axis: int | None) -> Leaf | None:
    """Views of it that are taken later will be views of one input."""
    with torch._C.DisableTorchFunction():
        if is_unrun(tensor) or not is_dense_tensor(tensor) or is_foreign(type(tensor)):
            return None
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return None
        leaf, view = _leaf_of(tensor)
    if leaf is None or leaf.is_weight:
        return None
    leaf.name = leaf.name or name
    _set_batch_axis(leaf, view, batch_axis)
    return leaf


def _set_batch_axis(leaf: Leaf, view: TensorType, batch_axis: int | None) -> None:
    leaf.batch_axis = None
    if batch_axis is not None and -len(view.shape) <= batch_axis < len(view.shape):
        strides = leaf.type.strides if leaf.dense else view.strides
        axis = view.shape[batch_axis], view.strides[batch_axis]
        axes = list(zip(leaf.type.shape, strides, strict=True))
        leaf.batch_axis = axes.index(axis) if axis in axes else None


def is_foreign(kind: Any) -> bool:
    """A subclass with a `__torch_dispatch__` of its own, such as a quantised weight."""
    own = kind is Deferred or issubclass(kind, Watched)
    return not own and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _leaf_of(tensor: Tensor) -> tuple[Leaf | None, TensorType]:
    real = tensor._cell.real if type(tensor) is Deferred else None
    plain = real.tensor if real else tensor
    if not is_dense_tensor(plain):
        raise NotRecordable
    if plain.is_conj() or plain.is_neg() or plain._is_zerotensor():
        with plain_pytorch():
            plain = plain.clone()
    view = type_of(plain)
    if 0 in view.shape:
        return None, view
    storage = storage_of(plain)
    if storage is not None and (written := storage.written()) is not None:
        if written.holds(view):
            return written, view
        koila._record.evaluate.commit(written)
    if real and real.whole is not None and (real.lasting or real.whole.numel() <= 2 * view.numel):
        whole = leaf_for(real.whole, kind := type_of(real.whole))
        if not whole.name:
            _set_batch_axis(whole, kind, real.batch_axis)
    leaf = leaf_for(plain, view)
    assert leaf.storage is not None
    if real:
        leaf.scope = real.scope
        return leaf, view
    if tensor._base is leaf.origin:
        leaf.storage.views[id(tensor)] = weakref.ref(tensor)
    if leaf.is_weight:
        leaf.owner = state.scope or leaf.owner
        state.log.weights.append(weakref.ref(leaf))
    elif leaf.live is None:
        for alias in (tensor, tensor._base):
            if alias is not None and address_of(alias) == address_of(plain):
                watch(alias, leaf.storage)
    if state.depth:  # until it ends, every write goes through the recording
        state.log.unwatched.append(weakref.ref(leaf))
    else:
        guard(leaf)
    return leaf, view


def guard(leaf: Leaf) -> None:
    """Against writes by plain PyTorch, for as long as a recording reads it."""
    if leaf.storage is None or leaf.live is not None or storage_of(leaf.origin) is not leaf.storage:
        return
    if leaf.is_weight and leaf.checksum is not None:
        return
    watch(leaf.origin, leaf.storage)
    if leaf.checksum is None and leaf.pending is None and leaf.may_change_unseen():
        leaf.take_checksum()


def _in_autograd_function() -> bool:
    """Its `forward` runs with both kinds of gradient off, and `no_grad` turns off only one."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _mark_boundary(tensor: Tensor, leaf: Leaf | None) -> None:
    """Autograd will reach the plain part of the graph last, and hand it a plain gradient."""
    if tensor._base is not None and tensor._base.requires_grad:
        tensor = tensor._base
    node: Any = tensor.grad_fn
    if node is None:
        known = leaf.storage.accumulators if leaf and leaf.storage else {}
        if id(tensor) in known:
            return
        with plain_pytorch(autograd=True):
            node = tensor.view_as(tensor).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        known[id(tensor)] = tensor, node
    if "koila" not in node.metadata:
        node.metadata["koila"] = True
        node._set_sequence_nr(0)
        node.register_prehook(koila._record.backward.at_boundary)
