"""Operators that are recorded as others: sources, random draws, masks, and BatchNorm's updates."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf
from koila._graph.types import TensorType, contiguous_type, memory_order
from koila._graph.values import Value, apply, converted, find_call, full
from koila._record import evaluate
from koila._record.cells import cell_of
from koila._record.deferred import Deferred, defer
from koila._record.immediate import Arguments, Keywords, run_now
from koila._record.operands import NotRecordable, is_unrun, read, value_of
from koila._record.recorder import RULES, Rule, assign, must_wait, pure, record, view
from koila._record.state import state

aten = torch.ops.aten

MAX_DRAWN_AT_ONCE = 16  # elements, which then come from PyTorch's own generator
MAX_SCRATCH = 1 << 16  # elements of an empty tensor of integers, which C++ may fill by its pointer

_seeds: weakref.WeakValueDictionary[tuple[int, int], Leaf] = weakref.WeakValueDictionary()
_positions: weakref.WeakKeyDictionary[Value, list[Tensor]] = weakref.WeakKeyDictionary()


def rule(*names: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(
            {f"aten::{each}" if isinstance(each, str) else each: function for each in names}
        )
        return function

    return register


def _named(op: OpOverload, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def _only_type(tensor: Tensor) -> tuple[Value, TensorType]:
    """For an operand whose elements are not read."""
    if is_unrun(tensor):
        return cell_of(tensor).value, cell_of(tensor).type
    return read(tensor)


def _result_type(op: OpOverload, args: Arguments, kwargs: Keywords) -> tuple[TensorType, Any]:
    """With the scope of its operands."""
    call, inputs = find_call(op, args, kwargs, _only_type)
    kind = call.results[0] if call.failure is None and not op._schema.is_mutable else None
    if kind is None or kwargs.get("pin_memory"):
        raise NotRecordable
    return kind, state.scope or next((each.scope for each in inputs if each.scope), None)


def _filled(kind: TensorType, number: Any, scope: Any) -> Value:
    value = full(kind, number)
    value.scope, value.flags = scope, state.flags
    return value


# Sources, and writes that do not read.


@rule("zeros_like", "ones_like", "empty_like", "full_like", "zeros", "ones", "empty")
@rule("new_zeros", "new_ones", "new_empty", "new_full", "_efficientzerotensor")
def _source(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    kind, scope = _result_type(op, args, kwargs)
    name = op._schema.name
    if name == "aten::empty" and not kind.dtype.is_floating_point and 0 < kind.numel <= MAX_SCRATCH:
        raise NotRecordable
    if name == "aten::new_empty" and not kind.shape and type(args[0]) is not Deferred:
        return run_now(op, args, kwargs, joins=False)  # it begins a deep copy
    number = _named(op, args, kwargs).get("fill_value", int("ones" in name))
    return defer(_filled(kind, number, scope), kind)


@rule(aten.empty_strided.default, aten.new_empty_strided.default)
def _strided_source(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    kind, scope = _result_type(op, args, kwargs)
    kind = kind._replace(strides=tuple(_named(op, args, kwargs)["stride"]))
    if memory_order(kind) is not None:
        return defer(_filled(kind, 0, scope), kind)
    flat = contiguous_type((kind.extent,), kind.dtype, kind.device)
    return view(
        aten.as_strided.default,
        (defer(_filled(flat, 0, scope), flat), kind.shape, kind.strides),
        {},
    )


@rule(aten.copy_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default)
def _overwrite(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    target, source = args[0], args[1] if len(args) > 1 else 0
    if not must_wait(args, kwargs, target):
        raise NotRecordable
    old, kind = _only_type(target)
    if not isinstance(source, Tensor):
        return assign(target, _filled(kind, source, state.scope or old.scope))
    try:
        value = converted(record(aten.clone.default, source), kind)
    except (RuntimeError, ValueError):
        raise NotRecordable from None
    return assign(target, value)


@rule(aten._to_copy.default)
def _conversion(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """PyTorch's own code reads a copy on the host by its pointer."""
    device = kwargs.get("device")
    if device is not None and device.type == "cpu" and _only_type(args[0])[1].device.type != "cpu":
        with plain_pytorch():
            return op(evaluate.elements_of(args[0]), **kwargs)
    return pure(op, args, kwargs)


@rule(aten._local_scalar_dense.default)
def _item(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    plain = evaluate.elements_of(args[0])
    with plain_pytorch():
        return op(plain)


# Indexing by a mask.


def _with_positions(indices: Arguments) -> list[Any]:
    """The backward pass selects by the same mask, and gets the same positions."""
    result: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            result.append(index)
            continue
        if not index.dim():
            raise NotRecordable
        mask = value_of(index)
        if mask not in _positions:
            coordinates = run_now(aten.nonzero.default, (index,), {})
            with plain_pytorch():
                _positions[mask] = [column.clone() for column in coordinates.unbind(1)]
        result += _positions[mask]
    return result


def _check_masks(x: Tensor, indices: Arguments) -> None:
    dim = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if is_mask and index.shape != x.shape[dim : dim + index.dim()]:
            raise NotRecordable
        dim += index.dim() if is_mask else 1


@rule(aten.index.Tensor)
def _index(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    with torch._C.DisableTorchFunction():
        _check_masks(*args)
        return pure(op, (args[0], _with_positions(args[1])), kwargs)


@rule(aten.masked_select.default)
def _masked_select(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    with torch._C.DisableTorchFunction():
        if args[0].shape != args[1].shape:
            raise NotRecordable
    return _index(aten.index.Tensor, (args[0], [args[1]]), {})


@rule(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    x, indices, values, *rest = args
    in_place, adds = op is not aten.index_put.default, bool(rest and rest[0])
    with torch._C.DisableTorchFunction():
        if in_place and not must_wait(args, kwargs, x):
            raise NotRecordable
        _check_masks(x, indices)
        if not (len(indices) == 1 and indices[0].dtype == torch.bool and not values.dim()):
            indices = _with_positions(indices)
    result = pure(aten.index_put.default, (x, indices, values, adds), {})
    return assign(x, value_of(result)) if in_place else result


# Random numbers. Each call has a seed of its own, so any plan that holds it draws the same.


def _seed(device: torch.device) -> Leaf:
    """From PyTorch's generator. A checkpoint restores that, so it draws the same leaf again."""
    with plain_pytorch():
        if device.type == "cuda":  # a draw there would wait for the GPU
            generator = torch.cuda.default_generators[device.index]
            key = generator.initial_seed() % 2**63, generator.get_offset()
            generator.set_offset(key[1] + 4)
        else:
            key = int(torch.randint(2**62, (), device="cpu")), 0
        if (leaf := _seeds.get(key)) is None:
            leaf = _seeds[key] = Leaf(torch.tensor(key, device="cpu"), None)
    return leaf


def _noise(op: OpOverload, kind: TensorType, scope: Any) -> Value:
    if kind.numel <= MAX_DRAWN_AT_ONCE or kind.dtype.is_complex:
        raise NotRecordable
    dtype = kind.dtype if kind.dtype.is_floating_point else torch.float32
    call, _ = find_call(op, (kind.shape,), {"dtype": dtype, "device": kind.device}, seeded=True)
    return apply(call, [_seed(kind.device)], scope, state.flags)


def _affine(value: Value, scale: Any, shift: Any) -> Value:
    return record(aten.add.Tensor, record(aten.mul.Tensor, value, scale), shift)


@rule("rand", "randn", "rand_like", "randn_like", "normal", "bernoulli")
@rule("normal_", "uniform_", "bernoulli_", "exponential_")
def _draw(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    a, name = _named(op, args, kwargs), op._schema.name.removeprefix("aten::")
    in_place = name.endswith("_")
    if (
        a.get("generator") is not None
        or "out" in a
        or (in_place and not must_wait(args, {}, args[0]))
    ):
        raise NotRecordable
    if in_place:
        old, kind = _only_type(args[0])
        scope = state.scope or old.scope
    else:
        kind, scope = _result_type(op, args, kwargs)
    single = kind._replace(dtype=torch.float64 if kind.dtype == torch.float64 else torch.float32)
    if name.startswith("bernoulli"):
        chance = a.get("p", a["self"])
        if isinstance(chance, float) and not 0 <= chance <= 1:
            raise NotRecordable
        less = aten.lt.Tensor if isinstance(chance, Tensor) else aten.lt.Scalar
        value = record(less, _noise(aten.rand.default, single, scope), chance)
    elif name.startswith("normal"):
        value = _affine(_noise(aten.randn.default, single, scope), a["std"], a["mean"])
    elif name == "uniform_":
        value = _affine(_noise(aten.rand.default, kind, scope), a["to"] - a["from"], a["from"])
    elif name == "exponential_":
        share = record(aten.clamp.default, _noise(aten.rand.default, single, scope), 2.0**-25)
        value = record(aten.div.Tensor, record(aten.log.default, share), -a["lambd"])
    else:
        value = _noise(aten.randn.default if "randn" in name else aten.rand.default, kind, scope)
    return assign(args[0], value) if in_place else defer(converted(value, kind), kind)


@rule(aten.native_dropout.default)
def _dropout(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    x, rate, training = args
    if training is False or not 0 < rate < 1:
        raise NotRecordable
    value, kind = read(x)
    noise = _noise(
        aten.rand.default, kind._replace(dtype=torch.float32), state.scope or value.scope
    )
    mask = record(aten.ge.Scalar, noise, rate)
    kept = record(aten.mul.Tensor, record(aten.mul.Tensor, x, mask), 1 / (1 - rate))
    return defer(kept, kept.type), defer(mask, mask.type)


@rule("_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention")
@rule("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_flash_attention_for_cpu")
def _attention(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    a = _named(op, args, kwargs)
    lower_right = op is aten._scaled_dot_product_flash_attention.default and a["is_causal"]
    if lower_right and a["query"].shape[-2] != a["key"].shape[-2]:
        raise NotRecordable
    return pure(op, args, kwargs, _seed(a["query"].device) if a["dropout_p"] else None)


@rule(
    *(f"_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient", "cudnn"))
)
def _attention_backward(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """It may be marked as random, and draws what the forward call drew."""
    return pure(op, args, kwargs)


# CTC, whose targets may lie end to end. Padded, they are split by sample like the rest.


@rule("_ctc_loss", "_ctc_loss_backward")
def _ctc_loss(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    a = _named(op, args, kwargs)
    kind = read(a["log_probs"])[1]
    names = ("targets", "input_lengths", "target_lengths")
    given = [evaluate.elements_of(a[n]) if isinstance(a[n], Tensor) else a[n] for n in names]
    if "out" in a or "out0" in a or kind.dtype not in (torch.float32, torch.float64):
        raise NotRecordable
    with plain_pytorch():
        padded = _padded_targets(kind, a["blank"], *map(torch.as_tensor, given))
        a |= {n: each.to(kind.device, torch.int64) for n, each in zip(names, padded, strict=True)}
    return pure(op.overloadpacket.Tensor, tuple(a.values()), {})


def _padded_targets(
    kind: TensorType, blank: int, targets: Tensor, frames: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """With their lengths. What is wrong is left to PyTorch, which has the message."""
    if len(kind.shape) != 3 or 0 in kind.shape or not 0 <= blank < kind.shape[2]:
        raise NotRecordable
    time, batch, _ = kind.shape
    if (
        targets.dtype not in (torch.int32, torch.int64)
        or any(
            n.shape != (batch,) or n.is_floating_point() or n.min() < 0 for n in (frames, counts)
        )
        or frames.max() > time
        or not (longest := int(counts.max()))
    ):
        raise NotRecordable
    if targets.dim() == 2 and len(targets) == batch and targets.shape[1] >= longest:
        return targets[:, :longest].clone(), frames.clone(), counts.clone()
    if targets.shape != (int(counts.sum()),):
        raise NotRecordable
    used = torch.arange(longest, device=counts.device) < counts[:, None]
    padded = targets.new_zeros(batch, longest).masked_scatter_(used.to(targets.device), targets)
    return padded, frames.clone(), counts.clone()


# BatchNorm, which writes its running statistics although its schema does not say so.


@rule(aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default)
def _batch_norm(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    x, weight, bias, mean, variance, training, momentum, eps = args
    if not training or mean is None:
        return pure(op, args, kwargs)
    results = pure(op, (x, weight, bias, None, None, True, 0.0, eps), {})
    value, kind = read(x)
    dims = [0, *range(2, len(kind.shape))]
    wide = converted(value, kind._replace(dtype=torch.promote_types(kind.dtype, torch.float32)))
    moments = pure(aten.var_mean.correction, (wide, dims), {"correction": 1})
    for running, now in zip((variance, mean), moments, strict=True):
        kept = record(aten.mul.Tensor, running, 1 - momentum)
        assign(running, record(aten.add.Tensor, kept, record(aten.mul.Tensor, now, momentum)))
    return results
