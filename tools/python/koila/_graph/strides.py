"""Reads and writes a view, given only where it lies in its storage.

The storage's contents are a value whose row-major order is the order in memory. Most views are then
a reshape, slices and a permutation, which a plan can split. The rest are taken by an index.
"""

import functools
import math
from typing import NamedTuple

import torch

from koila._graph.types import TensorType, memory_order
from koila._graph.values import Value, converted, emit

aten = torch.ops.aten


class Box(NamedTuple):
    """A run of the storage, seen with the shape `radices`, and the part of that from `corner`."""

    start: int
    radices: tuple[int, ...]
    corner: tuple[int, ...]
    sizes: tuple[int, ...]
    dims: tuple[int, ...]  # of the view, from the largest stride to the smallest


def in_memory_order(value: Value, kind: TensorType) -> Value:
    """The contents of the storage of a dense tensor that has this value."""
    order = memory_order(kind)
    assert order is not None
    return _permute(value, order)


def read_view(contents: Value, view: TensorType) -> Value:
    contents = _reinterpret(contents, view.dtype)
    order = memory_order(view)
    if order is not None and view.numel == contents.type.numel:
        shape = tuple(view.shape[dim] for dim in order)
        return _permute(_reshape(contents, shape), _inverse(order))
    box = _box_of(view, contents.type.numel)
    if box is None:
        rows = emit(aten.index_select.default, _reshape(contents, (-1,)), 0, _index_of(view))
        return _reshape(rows, view.shape)
    part = _reshape(_run_of(contents, box), box.radices)
    for dim, (start, size) in enumerate(zip(box.corner, box.sizes, strict=True)):
        part = _slice(part, dim, start, size)
    part = _reshape(part, tuple(view.shape[dim] for dim in box.dims))
    part = _permute(part, tuple(box.dims.index(dim) for dim in sorted(box.dims)))
    distinct = tuple(size if dim in box.dims else 1 for dim, size in enumerate(view.shape))
    return converted(_reshape(part, distinct), view)


def write_view(contents: Value, view: TensorType, value: Value) -> Value:
    """The storage's new contents."""
    before = contents.type
    contents = _reinterpret(contents, view.dtype)
    order = memory_order(view)
    if order is not None and view.numel == contents.type.numel:
        written = _permute(value, order)
    elif (box := _box_of(view, contents.type.numel)) is None:
        flat = _reshape(contents, (-1,))
        written = emit(aten.index_put.default, flat, [_index_of(view)], _reshape(value, (-1,)))
    else:
        for dim in range(len(view.shape)):
            value = value if dim in box.dims else _slice(value, dim, 0, 1)
        value = _reshape(value, tuple(view.shape[dim] for dim in sorted(box.dims)))
        value = _permute(value, tuple(sorted(box.dims).index(dim) for dim in box.dims))
        run = _reshape(_run_of(contents, box), box.radices)
        written = _scatter(run, _reshape(value, box.sizes), box.corner)
        if written.type.numel != contents.type.numel:
            written = _scatter(_reshape(contents, (-1,)), _reshape(written, (-1,)), (box.start,))
    return _reshape(_reinterpret(written, before.dtype), before.shape)


@functools.lru_cache(maxsize=4096)
def _box_of(view: TensorType, elements: int) -> Box | None:
    moving = (dim for dim, size in enumerate(view.shape) if size > 1 and view.strides[dim] > 0)
    dims = tuple(sorted(moving, key=lambda dim: -view.strides[dim]))
    strides = (*(view.strides[dim] for dim in dims), 1)
    sizes = (*(view.shape[dim] for dim in dims), 1)
    for start, length in ((0, elements), (view.offset, sizes[0] * strides[0])):
        spans = list(zip((length, *strides), strides, strict=False))
        if start + length > elements or any(outer % inner for outer, inner in spans):
            continue
        radices = tuple(outer // inner for outer, inner in spans)
        corner = tuple((view.offset - start) % outer // inner for outer, inner in spans)
        if all(c + n <= r for c, n, r in zip(corner, sizes, radices, strict=True)):
            return Box(start, radices, corner, sizes, dims)
    return None


def _run_of(contents: Value, box: Box) -> Value:
    length = math.prod(box.radices)
    if length == contents.type.numel:
        return contents
    return _slice(_reshape(contents, (-1,)), 0, box.start, length)


def _scatter(whole: Value, part: Value, corner: tuple[int, ...], dim: int = 0) -> Value:
    if whole.type.shape == part.type.shape:
        return part
    start, size = corner[dim], part.type.shape[dim]
    inner = _scatter(_slice(whole, dim, start, size), part, corner, dim + 1)
    if size == whole.type.shape[dim]:
        return inner
    rest = whole.type.shape[dim] - start - size
    pieces = [_slice(whole, dim, 0, start)] if start else []
    pieces += [inner, _slice(whole, dim, start + size, rest)] if rest else [inner]
    return emit(aten.cat.default, pieces, dim)


def _index_of(view: TensorType) -> Value:
    index = emit(aten.full.default, [], view.offset, dtype=torch.int64, device=view.device)
    for size, stride in zip(view.shape, view.strides, strict=True):
        steps = emit(aten.mul.Tensor, emit(aten.arange.default, size, device=view.device), stride)
        index = emit(aten.add.Tensor, emit(aten.unsqueeze.default, index, -1), steps)
    return _reshape(index, (-1,))


def _reinterpret(contents: Value, dtype: torch.dtype) -> Value:
    if contents.type.dtype == dtype:
        return contents
    flat = emit(aten.clone.default, _reshape(contents, (-1,)))
    return emit(aten.view.dtype, flat, dtype)


def _reshape(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.type.shape == shape else emit(aten.reshape.default, value, shape)


def _slice(value: Value, dim: int, start: int, size: int) -> Value:
    if size == value.type.shape[dim]:
        return value
    return emit(aten.slice.Tensor, value, dim, start, start + size)


def _permute(value: Value, order: tuple[int, ...]) -> Value:
    return value if list(order) == sorted(order) else emit(aten.permute.default, value, order)


def _inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(order.index(dim) for dim in range(len(order)))
