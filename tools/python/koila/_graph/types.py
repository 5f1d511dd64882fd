"""A tensor without its elements."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The elements of storage from its first to its last."""
        spans = (stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + sum(spans) if self.numel else 0

    def contiguous(self) -> "TensorType":
        return contiguous_type(self.shape, self.dtype, self.device)


def type_of(tensor: Tensor) -> TensorType:
    shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
    return TensorType(shape, tensor.stride(), offset, tensor.dtype, tensor.device)


@functools.lru_cache(maxsize=4096)
def contiguous_type(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> TensorType:
    strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
    return TensorType(shape, strides, 0, dtype, device)


@functools.lru_cache(maxsize=4096)
def memory_order(kind: TensorType) -> tuple[int, ...] | None:
    """The permutation that makes it contiguous. There is none if it has gaps or overlaps."""
    long = [dim for dim, size in enumerate(kind.shape) if size > 1]
    ordered = sorted(long, key=lambda dim: -kind.strides[dim])
    expected = 1
    for dim in reversed(ordered):
        if kind.strides[dim] != expected and kind.numel:
            return None
        expected *= kind.shape[dim]
    moved = dict(zip(long, ordered, strict=True))
    return tuple(moved.get(dim, dim) for dim in range(len(kind.shape)))
