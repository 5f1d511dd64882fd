"""Plain tensors that a recording reads. They must hold the same elements when it runs."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from koila import _core
from koila._graph.keys import plain_pytorch
from koila._graph.strides import read_view, write_view
from koila._graph.types import TensorType, contiguous_type, memory_order, type_of
from koila._graph.values import Value

MAX_COPIED_BYTES = 1 << 20  # of a tensor that shares its memory with NumPy or another process
SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

address_of = torch._C._storage_address  # type: ignore[attr-defined]


class Leaf(Value):
    """A run of a storage, in memory order, or else a tensor that has gaps, as it is."""

    __slots__ = (
        *("origin", "layout", "dense", "storage", "version", "checksum", "live", "stale"),
        *("pending", "is_weight", "name", "batch_axis", "owner"),
    )

    def __init__(self, tensor: Tensor, storage: "Storage | None") -> None:
        self.layout = layout = type_of(tensor)
        order = memory_order(layout)
        shape = layout.shape if order is None else tuple(layout.shape[dim] for dim in order)
        super().__init__(None, (), contiguous_type(shape, layout.dtype, layout.device))
        self.origin, self.storage, self.dense = tensor, storage, order is not None
        self.is_weight = isinstance(tensor, nn.Parameter)
        self.version = None if tensor.is_inference() else tensor._version
        self.checksum: Any = None  # while nothing tells of writes to it
        self.live: Tensor | None = None  # the memory that `tensor` is a copy of
        self.stale = False
        self.pending: Value | None = None  # the contents after writes that have not run
        self.name = ""  # of an argument
        self.batch_axis: int | None = None
        self.owner: Any = None  # the scope whose budget counts a weight
        with plain_pytorch():
            self.tensor = tensor.detach() if order is None else tensor.permute(order)
            if not self.is_weight and not tensor.untyped_storage().resizable():
                if layout.nbytes <= MAX_COPIED_BYTES:
                    self.live, self.tensor = self.tensor, self.tensor.clone()
                else:
                    self.checksum = _checksum(self.tensor)

    def holds(self, view: TensorType) -> bool:
        layout = self.layout
        return view == layout or (
            self.dense
            and view.dtype == layout.dtype
            and layout.offset <= view.offset <= layout.offset + layout.numel - view.extent
        )

    def read(self, view: TensorType) -> Value:
        contents = self.pending or self
        if not self.dense or (view == self.layout and view.strides == self.type.strides):
            return contents
        return read_view(contents, view._replace(offset=view.offset - self.layout.offset))

    def write(self, view: TensorType, value: Value) -> None:
        if self.dense:
            view = view._replace(offset=view.offset - self.layout.offset)
            value = write_view(self.pending or self, view, value)
        self.pending = value
        self.version = None  # autograd counts the write now

    def commit(self, contents: Tensor) -> None:
        target, storage = self.tensor if self.live is None else self.live, self.storage
        for leaf in storage.leaves() if storage else ():
            leaf.set_aside()
        if storage is not None:
            storage.unwatch()
        with plain_pytorch():
            target.copy_(contents)

    def set_aside(self) -> None:
        """Before its memory is written: whatever still reads this leaf reads a copy."""
        if self.live is None and not self.has_changed():
            with plain_pytorch():
                self.tensor = self.tensor.clone()
        self.version = self.checksum = self.live = self.pending = None
        self._leave_storage()

    def take_checksum(self) -> None:
        """A fused optimiser, or a write through `.data`, leaves the version as it is."""
        if self.checksum is None and self.live is None:
            with plain_pytorch():
                self.checksum = _checksum(self.tensor)

    def may_change_unseen(self) -> bool:
        """An alias that `.data` or NumPy gave earlier has its own version, and is not watched."""
        assert self.storage is not None
        if self.origin.is_inference() and not self.is_weight:
            return True  # it has no version, and its views have no base
        own = [each for leaf in self.storage.leaves() for each in (leaf.tensor, leaf.origin)]
        views = {key: each for key, each in self.storage.views.items() if each() is not None}
        self.storage.views = views
        known = [*own, *(view for each in views.values() if (view := each()) is not None)]
        return _core.is_borrowed(self.origin) or self.storage.has_others_than(known)

    def may_be_cached(self) -> bool:
        """Until its block ends, autocast uses a weight's first cast, whatever is written."""
        device = self.type.device.type
        return torch.is_autocast_cache_enabled() and torch.is_autocast_enabled(device)

    def has_changed(self) -> bool:
        if self.stale or self.live is not None:
            return self.stale
        self.stale = self.version is not None and self.origin._version != self.version
        if self.checksum is not None and not self.stale:
            with plain_pytorch():
                now = _checksum(self.tensor)
                self.stale = bool(
                    now != self.checksum if self.tensor.is_cpu else not now.equal(self.checksum)
                )
        return self.stale

    def is_current(self) -> bool:
        """True if a new read of its memory may be a read of this leaf."""
        if self.pending is not None:
            return True
        if self.live is not None:
            with plain_pytorch():
                return torch.equal(self.live, self.tensor)
        if self.has_changed():
            return False
        if self.is_weight:
            self.checksum = None
        return True

    def _leave_storage(self) -> None:
        if self.storage is not None:
            self.storage.references = [r for r in self.storage.references if r() is not self]
            self.storage = None


class Storage:
    """The leaves on one storage. It lives as long as they do."""

    __slots__ = ("__weakref__", "accumulators", "references", "views", "watched")

    def __init__(self) -> None:
        self.references: list[weakref.ref[Leaf]] = []
        self.watched: dict[int, tuple[Tensor, type]] = {}  # with their own classes
        # That were read, by id. Autograd saves them, and they share their base's version.
        self.views: dict[int, weakref.ref[Tensor]] = {}
        self.accumulators: dict[int, tuple[Tensor, Any]] = {}  # autograd's nodes, by tensor

    def leaves(self) -> list[Leaf]:
        return [leaf for reference in self.references if (leaf := reference()) is not None]

    def written(self) -> Leaf | None:
        return next((leaf for leaf in self.leaves() if leaf.pending is not None), None)

    def has_others_than(self, known: Iterable[Tensor]) -> bool:
        """True if a tensor lies on it that is neither watched nor one of these."""
        tensors = [*known, *(tensor for tensor, _ in self.watched.values())]
        storage = tensors[0].untyped_storage()
        users: int = torch._C._storage_Use_Count(storage._cdata) - 1  # but for `storage` itself
        return users > len({each._cdata for each in tensors if address_of(each) == storage._cdata})

    def unwatch(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, the modules that this needs may have been emptied.
        while self.watched and not is_finalizing():
            _, (tensor, kind) = self.watched.popitem()
            restore_class(tensor, kind)

    __del__ = unwatch


_storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


def restore_class(tensor: Tensor, kind: Any) -> None:
    tensor.__class__ = kind
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        _core.attach(tensor, tensor, True)  # its operators may have been routed to Python


def storage_of(tensor: Tensor) -> Storage | None:
    """None if no recording reads it."""
    return _storages.get(address_of(tensor))


def leaf_for(tensor: Tensor, view: TensorType) -> Leaf:
    """One that holds the tensor's elements. Views of one tensor share a leaf."""
    address = address_of(tensor)
    storage = _storages.get(address)
    if storage is None:
        storage = _storages[address] = Storage()
    for leaf in storage.leaves():
        if leaf.holds(view):
            if leaf.is_current():
                return leaf
            leaf._leave_storage()
    leaf = Leaf(_anchor(tensor, view, address), storage)
    storage.references = [*(r for r in storage.references if r() is not None), weakref.ref(leaf)]
    return leaf


def _anchor(tensor: Tensor, view: TensorType, address: int) -> Tensor:
    """The tensor that this is a view of, unless that is far larger, as a data set is."""
    base = tensor._base
    if base is not None and address_of(base) == address:
        whole = type_of(base)
        if (
            whole.dtype == view.dtype
            and memory_order(whole) is not None
            and whole.offset <= view.offset <= whole.offset + whole.numel - view.extent
            and (isinstance(base, nn.Parameter) or whole.numel < 2 * view.numel)
        ):
            return base
    if 0 in view.strides:
        shape = [size if step else 1 for size, step in zip(view.shape, view.strides, strict=True)]
        if memory_order(view._replace(shape=tuple(shape))) is not None:
            with plain_pytorch(autograd=True), torch.no_grad():
                return tensor.as_strided(shape, view.strides)
    return tensor


def _checksum(tensor: Tensor) -> Any:
    """On a GPU it is two sums, of the bits and of the numbers, which stay there."""
    flat = tensor.contiguous().view(-1)
    if flat.is_cpu:
        return _core.checksum(flat)
    bits = flat.view(SAME_SIZE_INTEGERS[min(flat.itemsize, 4)])
    total = flat.nansum() if flat.is_floating_point() else bits[::2].sum(dtype=bits.dtype)
    return torch.stack([bits.sum(dtype=bits.dtype).double(), total.double().nan_to_num()])
