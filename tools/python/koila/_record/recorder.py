"""Records one call of an operator, by its kind: pure, a view, or a write."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

import koila  # for the modules above this one
from koila import _core
from koila._graph.calls import Call
from koila._graph.strides import read_view
from koila._graph.types import TensorType, type_of
from koila._graph.values import COSTLY, TRAINING, Value, apply, find_call, full, items_of
from koila._record import backward, evaluate, writes
from koila._record.cells import Storage, cell_of, current_task, storage_for
from koila._record.deferred import Deferred, defer
from koila._record.immediate import Arguments, Keywords, plain_view, run_now, tensors_in, written_by
from koila._record.operands import (
    NotRecordable,
    has_pending_write,
    is_foreign,
    is_unrun,
    read,
    write,
)
from koila._record.state import state
from koila._record.watch import is_recording

aten = torch.ops.aten
Rule = Callable[[OpOverload, Arguments, Keywords], Any]

RULES: dict[Any, Rule] = {}  # for single operators, by overload or by name
BY_GEOMETRY = (aten.as_strided.default, aten._reshape_alias.default)
REINTERPRETING = (aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default)
INVOLUTIONS = {
    aten._conj.default: aten.conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}

_rules: dict[int, Rule] = {}


def dispatch(op: OpOverload, types: Any, args: Arguments, kwargs: Keywords, in_mode: bool) -> Any:
    for kind in types:
        if kind is not Deferred and is_foreign(kind):
            return NotImplemented  # it spells the call out first
    rule = _rule_of(op)
    task = current_task()
    is_plain = (not in_mode or state.paused is not None) and not is_recording() and rule is not view
    if is_plain and not any(map(_joins, tensors_in((*args, *kwargs.values())))):
        return (_decomposed if rule is _decomposed else _plainly)(op, args, kwargs)
    if task != -1 and task != state.task:
        backward.begin(tensors_in(args))
    state.flags = 0 if task == -1 else TRAINING
    try:
        return rule(op, args, kwargs)
    except NotRecordable:
        pass
    return run_now(op, args, kwargs)


def record(op: OpOverload, *args: Any, **kwargs: Any) -> Value:
    """A call with one result, on tensors or values."""
    call, inputs = _recordable(op, args, kwargs)
    return apply(call, inputs, state.scope, state.flags)


def pure(op: OpOverload, args: Arguments, kwargs: Keywords, seed: Value | None = None) -> Any:
    call, inputs = _recordable(op, args, kwargs, seed is not None)
    value = apply(call, inputs if seed is None else [*inputs, seed], state.scope, state.flags)
    if call.single:
        kind = value.type
        return defer(value if 0 not in kind.shape else full(kind, 0), kind)
    items = zip(items_of(value), call.constants, strict=True)
    return call.layout.unflatten(
        [defer(item, item.type) if item else other for item, other in items]
    )


def assign(target: Tensor, value: Value) -> Tensor:
    write(target, value)
    if not state.depth and not is_unrun(target):
        writes.secure(None)
    return target


def must_wait(args: Arguments, kwargs: Keywords, target: Tensor) -> bool:
    """False for a write to a plain tensor that takes no memory and little work."""
    if is_unrun(target) or has_pending_write(target):
        return True
    for tensor in tensors_in((*args, *kwargs.values())):
        if is_unrun(tensor):
            value = cell_of(tensor).read()
            if value.flags & (COSTLY | TRAINING) or value.type.numel > 1:
                return True
        elif has_pending_write(tensor):
            return True
    return False


def _joins(tensor: Tensor) -> bool:
    if type(tensor) is not Deferred:
        return bool(state.log.writes) and has_pending_write(tensor)
    real = tensor._cell.real
    if real is None or real.joins or (tensor.requires_grad and torch.is_grad_enabled()):
        return True
    return bool(state.log.writes) and has_pending_write(tensor)


def _plainly(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    return run_now(op, args, kwargs, joins=False)


def _recordable(
    op: OpOverload, args: Arguments, kwargs: Keywords, seeded: bool = False
) -> tuple[Call, list[Value]]:
    call, inputs = find_call(op, args, kwargs, read, seeded)
    if call.failure is not None:
        raise NotRecordable
    return call, inputs


def _rule_of(op: OpOverload) -> Rule:
    return _rules.get(id(op)) or _rules.setdefault(id(op), _rule_for(op))


def _rule_for(op: OpOverload) -> Rule:
    name = op._schema.name
    if rule := RULES.get(op) or RULES.get(name):
        return rule
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op._name)
    if not torch._C._dispatch_has_kernel(op._name) or name.startswith(("c10d", "profiler::")):
        return _plainly
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
        return _decomposed
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place
    if op.is_view:
        return view
    if torch.Tag.nondeterministic_seeded in op.tags or name.startswith("aten::_foreach"):
        return run_now
    if op._schema.is_mutable:
        return functools.partial(_write, _pure_form(op))
    return pure


def _decomposed(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """Autograd spells these out, and inference mode leaves autograd out."""
    if not state.depth:
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    with koila._record.scopes.RecordingMode():  # type: ignore[no-untyped-call]
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def view(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    source = args[0]
    if type(source) is not Deferred or (cell := source._cell).real is not None:
        return plain_view(op, args, kwargs)
    if op is aten.detach.default or op is aten.alias.default:
        return _alias(source, cell.read(), cell.type)
    call, inputs = _recordable(op, args, kwargs)
    if not call.single:
        items = items_of(apply(call, inputs, state.scope, state.flags))
        return [_alias(source, item, item.type) for item in items if item]
    kind = call.results[0]
    assert kind is not None
    if 0 in kind.shape:
        return _alias(source, full(kind, 0), kind)
    if op in INVOLUTIONS:
        flipped = _alias(source, record(INVOLUTIONS[op], source), kind)
        cell_of(flipped).involutions = (*cell.involutions, INVOLUTIONS[op])
        return flipped
    if op in BY_GEOMETRY or op in REINTERPRETING:
        if cell.involutions:  # in PyTorch, which knows of them, this would have copied it
            return view(op, (pure(aten.clone.default, (source,), {}), *args[1:]), kwargs)
        return _alias(source, read_view(storage_for(source).contents, kind), kind)
    return _alias(source, apply(call, inputs, state.scope, state.flags), kind)


def _alias(source: Tensor, value: Value, kind: TensorType) -> Tensor:
    cell = source._cell  # type: ignore[attr-defined]
    storage: Storage = cell.storage or storage_for(source)
    if torch.is_inference_mode_enabled() != source.is_inference():
        with torch._C._InferenceMode(source.is_inference()):
            alias = defer(value, kind)
    else:
        alias = defer(value, kind)
    made = alias._cell  # type: ignore[attr-defined]
    made.storage, made.version = storage, storage.version
    if cell.involutions:
        made.involutions = cell.involutions
    storage.tensors.append(state.log.tensors[-1])
    return alias


def _reshape_in_place(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """`squeeze_` and its kin."""
    tensor, name = args[0], op._schema.name.removeprefix("aten::")
    if not is_unrun(tensor) or name == "set_":
        return _reshape_memory(op, args, kwargs)
    cell = cell_of(tensor)
    if name.startswith("resize"):
        shape = args[1].shape if name == "resize_as_" else args[1]
        if tuple(shape) == cell.type.shape:
            return tensor
        if cell.type.numel:
            return _reshape_memory(op, args, kwargs)
        kind = cell.type._replace(shape=tuple(shape)).contiguous()
        _become(tensor, defer(full(kind, 0), kind))
    elif name != "detach_":
        form = getattr(getattr(aten, name[:-1]), _overload(op, name[:-1]))
        _become(tensor, view(form, args, kwargs))
    return tensor


def _reshape_memory(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """`set_` shares its argument's memory. No element changes."""
    with torch._C.DisableTorchFunction():
        plain = [evaluate.memory_of(e, written=True) if isinstance(e, Tensor) else e for e in args]
        op(*plain, **kwargs)
    if type(args[0]) is Deferred:
        _core.attach(args[0], plain[0], False)
    return args[0]


def _become(tensor: Tensor, other: Tensor) -> None:
    cell = tensor._cell = cell_of(other)  # type: ignore[attr-defined]
    _core.restride(tensor, cell.type.shape, cell.type.strides, cell.type.offset)
    other._cell = type(cell)(cell.value, cell.type)  # type: ignore[attr-defined]


def _overload(op: OpOverload, name: str) -> str:
    """That of the operator `name` which takes the same arguments, but for `out`."""

    def signature(each: OpOverload) -> list[tuple[str, str]]:
        return [(p.name, str(p.type)) for p in each._schema.arguments if not p.is_out]

    packet = getattr(aten, name, None)
    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        if not candidate._schema.is_mutable and signature(candidate) == signature(op):
            return str(overload)
    return ""


def _pure_form(op: OpOverload) -> OpOverload | None:
    name = op._schema.name.removeprefix("aten::")
    if (
        op.namespace != "aten"
        or sum(bool(p.alias_info and p.alias_info.is_write) for p in op._schema.arguments) != 1
    ):
        return None
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    overload = _overload(op, name)
    return getattr(getattr(aten, name), overload) if overload else None


def _write(form: OpOverload | None, op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    targets = written_by(op, args, kwargs)
    if form is None or len(targets) != 1 or not must_wait(args, kwargs, target := targets[0]):
        raise NotRecordable
    outs = [each.name for each in op._schema.arguments if each.is_out]
    rule = _rule_of(form)
    result = rule(form, args, {name: each for name, each in kwargs.items() if name not in outs})
    value, kind = read(result)
    with torch._C.DisableTorchFunction():
        wanted = type_of(target)
    if outs and is_unrun(target) and kind.shape != wanted.shape:
        wanted = kind._replace(dtype=wanted.dtype)
        _become(target, defer(full(wanted, 0), wanted))
    if kind.shape != wanted.shape or not torch.can_cast(kind.dtype, wanted.dtype):
        raise NotRecordable  # PyTorch has the message
    return assign(target, value)


def _may_share_memory(tensor: Tensor, other: Tensor) -> Any:
    """`tensor.data = other` asks this, and then copies the pointer with no further call."""
    for each in (tensor, other):
        if type(each) is Deferred:
            evaluate.memory_of(each, written=each is tensor)
    if type(tensor) is Deferred:
        real = cell_of(tensor).real
        assert real is not None
        cell_of(tensor).real = real._replace(tensor=evaluate.elements_of(other), whole=None)
    op = aten._has_compatible_shallow_copy_type.default
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, other)


def _split_at(tensor: Tensor, indices: Tensor, dim: int = 0) -> Any:
    """PyTorch reads the indices by their pointer."""
    known = evaluate.elements_of(indices) if type(indices) is Deferred else indices
    op = aten.tensor_split.tensor_indices_or_sections
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, tensor, known, dim)


# Only calls with a Python subclass or mode have this key, and it comes before autograd's.
_library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
_library.impl("_has_compatible_shallow_copy_type", _may_share_memory, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
_library.impl("tensor_split.tensor_indices_or_sections", _split_at, "PythonTLSSnapshot")  # type: ignore[no-untyped-call]
