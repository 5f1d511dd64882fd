"""Notices what plain PyTorch is about to do to a tensor that a recording reads or writes.

While that lasts, the tensor's class is a subclass of its own, whose `__torch_function__` is told.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import koila  # for the modules above this one, which run what is recorded
from koila._graph.leaves import Storage, restore_class, storage_of
from koila._record.deferred import Deferred
from koila._record.state import state

READS_NO_ELEMENT = frozenset(
    """shape dtype device layout ndim size dim numel stride storage_offset nbytes itemsize
    element_size is_contiguous is_floating_point is_complex is_cuda is_cpu is_meta is_sparse
    is_nested is_quantized is_inference is_leaf requires_grad requires_grad_ retain_grad
    retains_grad grad _grad grad_fn register_hook _version _base __hash__ __len__""".split()  # noqa: SIM905
)
READS_ALL_ELEMENTS = frozenset(("tolist", "__repr__", "__reduce_ex__", "__deepcopy__"))
EXPOSES_MEMORY = frozenset(
    """data numpy __array__ data_ptr untyped_storage storage __dlpack__ __cuda_array_interface__
    share_memory_ apply_ map_ map2_""".split()  # noqa: SIM905
)
ALIASES = frozenset(("detach", "__getitem__", "view"))
WRITES_QUIETLY = frozenset(("batch_norm", "instance_norm", "__setitem__"))


class Watched:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list(_tensors_in((*args, *kwargs.values())))
        watched = {id(each): each for each in tensors if isinstance(each, Watched)}
        for tensor in watched.values():
            restore_class(tensor, type(tensor).__bases__[1])
        try:
            name = function.__name__
            name = function.__self__.__name__ if name in ("__get__", "__set__") else name
            if name not in READS_NO_ELEMENT:
                recorded = is_recording() or any(type(each) is Deferred for each in tensors)
                written = _written_by(name, args, kwargs)
                for tensor in watched.values():
                    if _prepare(tensor, name, recorded, id(tensor) in written):
                        with koila._record.scopes.Call(None):
                            return function(*args, **kwargs)
            result = function(*args, **kwargs)
            aliases = type(result) is Tensor and not state.depth and name in ALIASES
            if aliases and (storage := storage_of(result)) is not None and storage.watched:
                watch(result, storage)
            return result
        finally:
            for tensor in watched.values():
                storage = storage_of(tensor)
                if storage is not None and id(tensor) in storage.watched:
                    tensor.__class__ = _watched_class(storage.watched[id(tensor)][1])
                    if not state.depth and storage.written() is not None:
                        route_operators(storage, True)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only while a write to it is pending."""
        if Deferred in types:
            return NotImplemented
        with torch._C.DisableTorchFunction():
            for tensor in _tensors_in((*args, *(kwargs or {}).values())):
                if isinstance(tensor, Watched) and (storage := storage_of(tensor)) is not None:
                    if (leaf := storage.written()) is not None:
                        koila._record.evaluate.commit(leaf)
                    route_operators(storage, False)
            return op(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__torch_function__(_deep_copy, (), (self, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__torch_function__(_reduce, (), (self, protocol))


def watch(tensor: Tensor, storage: Storage) -> None:
    kind = type(tensor)
    if not issubclass(kind, Watched) and id(tensor) not in storage.watched:
        storage.watched[id(tensor)] = tensor, kind
        tensor.__class__ = _watched_class(kind)


def route_operators(storage: Storage, on: bool) -> None:
    """With `on`, every operator on its watched tensors reaches `Watched.__torch_dispatch__`."""
    for tensor, kind in storage.watched.values():
        if isinstance(tensor, Watched) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
            koila._core.attach(tensor, tensor, not on)


def is_recording() -> bool:
    """True if a call on plain tensors would be recorded."""
    paused = state.paused
    return state.depth > 0 and (
        paused is None or torch._C._current_graph_task_id() not in (paused, -1)
    )


def _prepare(tensor: Tensor, name: str, recorded: bool, written: bool) -> bool:
    """True if the function must be recorded, since a gradient passes through a pending write."""
    storage = storage_of(tensor)
    if storage is None:
        return False
    evaluate = koila._record.evaluate
    exposed = name in EXPOSES_MEMORY and not (name == "data" and recorded and not written)
    if (leaf := storage.written()) is not None:
        if exposed or name in READS_ALL_ELEMENTS:
            evaluate.commit(leaf)
        elif not is_recording():
            if tensor.requires_grad and torch.is_grad_enabled():
                return True
            evaluate.commit(leaf)
    if exposed or (written and not recorded):
        evaluate.release(storage, settles=True)
    return False


def _written_by(name: str, args: Any, kwargs: Any) -> set[int]:
    in_place = name.endswith("_") and not name.endswith("__")
    if (
        name in WRITES_QUIETLY
        or (name == "embedding" and kwargs.get("max_norm"))
        or name.startswith("_fused")
    ):
        targets = (*args[:1],) if name == "__setitem__" else (*args, *kwargs.values())
    elif in_place or kwargs.get("inplace") or (name.startswith("__i") and len(args) > 1):
        targets = (*args[:1], kwargs.get("tensor"))
    else:
        targets = (args[0] if name == "data" and len(args) > 1 else None, kwargs.get("out"))
    return {id(each) for each in _tensors_in(targets)}


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


@functools.cache
def _watched_class(kind: Any) -> Any:
    """What was an instance of the tensor's class still is, which `assert_close` asks."""
    checks = {"__instancecheck__": lambda _, other: isinstance(other, kind)}
    members = {"__slots__": (), "__module__": kind.__module__}
    return type("Watching", (type(kind),), checks)(kind.__name__, (Watched, kind), members)


def _deep_copy(tensor: Any, memo: Any) -> Any:
    return tensor.__deepcopy__(memo)


def _reduce(tensor: Any, protocol: Any) -> Any:
    return tensor.__reduce_ex__(protocol)


_deep_copy.__name__, _reduce.__name__ = "__deepcopy__", "__reduce_ex__"
