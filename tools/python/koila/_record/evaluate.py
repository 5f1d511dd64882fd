"""Gives deferred tensors their elements, and chooses what else to compute in the same run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from koila import _core
from koila._errors import BudgetError, Error
from koila._graph import leaves
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf
from koila._graph.recording import Recording
from koila._graph.types import TensorType, type_of
from koila._graph.values import COSTLY, TRAINING, Value, find_call
from koila._plans.budget import Scope, lazy_scope
from koila._plans.compute import StaleError, check_leaves, compute
from koila._plans.exchange import Progress, exchange
from koila._record import lookahead, operands
from koila._record.cells import Real, cell_of, current_task, is_training, living, unrun
from koila._record.deferred import NO_VALUE
from koila._record.state import state
from koila._record.watch import route_operators, watch

aten = torch.ops.aten

# The shares of a step's room that may go to results which nobody has asked for yet.
AT_STEP_END = 3 / 4
MIDWAY = 1 / 4


class Target(NamedTuple):
    """A value, and the tensors that are views of it. Or one view, which is computed `alone`."""

    value: Value
    tensors: list[Tensor]
    alone: bool = False


def elements_of(tensor: Tensor) -> Tensor:
    """A plain tensor that must not be written. The deferred one may stay as it is."""
    if operands.is_unrun(tensor):
        return peek([cell_of(tensor).read()])[0]
    plain: Tensor = operands.plain_of(tensor)
    storage = (
        leaves.storage_of(plain) if plain.layout is torch.strided and not plain.is_nested else None
    )
    if storage is not None and (leaf := storage.written()) is not None:
        commit(leaf)
    return plain


def memory_of(tensor: Tensor, written: bool = False) -> Tensor:
    """The plain tensor that it is from here on, which may be written."""
    if operands.is_unrun(tensor):
        storage = cell_of(tensor).storage
        aliases = [t for t in unrun(living()[0]) if storage and cell_of(t).storage is storage]
        (target,) = targets_of([tensor, *aliases], apart=not written)
        if not written and not _within([target], 1, AT_STEP_END):
            (target,) = targets_of([tensor])
        (contents,) = peek([target.value])
        with plain_pytorch():
            _attach(target, contents, joins=True)
    plain = elements_of(tensor)
    if plain.layout is torch.strided and (shared := leaves.storage_of(plain)) is not None:
        release(shared, settles=False, copy=written)
    return plain


def peek(values: Sequence[Value]) -> list[Tensor]:
    """For code that needs a value in the middle of a step."""
    scope = _scope_of(values)
    # What is kept depends on a rank's room, and they must all need the same runs.
    if all(value.tensor is not None for value in values) or _is_collective(values, scope):
        return compute(values, scope)
    flags = 0
    for value in values:
        flags |= value.flags
    inferring = not flags & TRAINING and not torch.is_grad_enabled() and current_task() == -1
    if inferring:
        held = [tensor for tensor in unrun(living()[0]) if not is_training(tensor)]
        if any(cell_of(tensor).value.flags & COSTLY for tensor in held):
            optional = _within(targets_of(held), AT_STEP_END, AT_STEP_END)
            return realise([], optional, _writes(training=False), True, values)
    if not flags & COSTLY:
        return compute(values, scope)
    return lookahead.read(values) or _keeping(values)


def _is_collective(values: Sequence[Value], scope: Scope) -> bool:
    """A read after a sharded model's call, where no backward pass makes the ranks meet again."""
    return bool(scope.shares) and not state.depth and not any(v.flags & TRAINING for v in values)


def settle(
    training: bool, each: float = AT_STEP_END, since: int | None = None, together: bool = False
) -> None:
    """Computes what Python refers to, if it fits. What is newer than `since` stays deferred.

    Reading a deferred result of a sharded model takes all the ranks. So if they settle `together`,
    and one has too little room, all leave the same results deferred.
    """
    held, _ = living()
    chosen = [tensor for tensor in unrun(held) if training or not is_training(tensor)]
    wanted = [tensor for tensor in chosen if cell_of(tensor).wanted]
    targets = targets_of(tensor for tensor in chosen if cell_of(tensor).wanted is None)
    optional = _within(targets, each, AT_STEP_END)
    if together and exchange.serve(Progress.CALL_DONE, len(optional) < len(targets)):
        optional = [target for target in optional if not target.value.type.shape]
        for tensor in (tensor for target in targets for tensor in target.tensors):
            cell_of(tensor).wanted = False
    realise(targets_of(wanted), optional, _writes(training), True, planned=since is not None)
    if together:
        _end_together(
            [t for t in chosen if operands.is_unrun(t) and cell_of(t).order > (since or 0)]
        )
    retire(tensor for tensor in held if since is None or cell_of(tensor).order < since)


def _end_together(deferred: list[Tensor]) -> None:
    """A rank that has all its results will not come when another reads one of these."""
    values = (cell_of(tensor).read() for tensor in deferred)
    results = [value for value in values if not _is_whole_weight(value)]
    if exchange.serve(Progress.CALL_DONE, not results):
        exchange.expire(Recording(results).leaves)


def _is_whole_weight(value: Value) -> bool:
    """Of a sharded model. It is never worth keeping."""
    return exchange.reads(value.inputs)


def settle_detached(tensors: Iterable[Tensor]) -> None:
    """Computes sums and the like that no gradient passes through, and the pending writes."""
    targets = targets_of(tensor for tensor in tensors if cell_of(tensor).wanted is None)
    detached = [each for each in targets if not any(t.requires_grad for t in each.tensors)]
    realise([], _within(detached, MIDWAY, AT_STEP_END), _writes(training=True), False)


def finish(gradients: Sequence[Tensor], held: Sequence[Tensor]) -> None:
    """At the end of a backward pass."""
    targets = targets_of(gradients)
    given = {id(tensor) for target in targets for tensor in target.tensors}
    others = [tensor for tensor in unrun(held) if id(tensor) not in given]
    wanted = targets_of(tensor for tensor in others if cell_of(tensor).wanted)
    floating = [target for target in targets if target.value.type.dtype.is_floating_point]
    rest = [target for target in targets if not target.value.type.dtype.is_floating_point]
    spills = bool(targets) and _scope_of(target.value for target in targets).spills_gradients
    taken = sum(target.value.type.nbytes for target in (wanted if spills else (*targets, *wanted)))
    optional = _survivors([tensor for tensor in others if cell_of(tensor).wanted is None], taken)
    try:
        realise(
            [*floating, *rest, *wanted], optional, _writes(True), False, (), len(floating), True
        )
    finally:
        for tensor in filter(operands.is_unrun, others):  # no later step tries them again
            cell_of(tensor).wanted = False
    retire(held)


def commit(leaf: Leaf) -> None:
    """Runs the pending writes, since something is about to read one of them."""
    realise([], [], list({leaf: None} | state.log.writes), False)


def release(storage: leaves.Storage, settles: bool, copy: bool = False) -> None:
    """It may be written from here on. First it `settles` what its weights would make stale."""
    if settles and any(leaf.is_weight for leaf in storage.leaves()):
        settle(training=True)
    for leaf in storage.leaves():
        if leaf.is_weight and not copy and not leaf.may_be_cached():
            leaf.take_checksum()
        else:
            leaf.set_aside()
    storage.unwatch()


def targets_of(tensors: Iterable[Tensor], apart: bool = True) -> list[Target]:
    groups: defaultdict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in tensors:
        groups[id(cell_of(tensor).storage or cell_of(tensor))][id(tensor)] = tensor
    targets = []
    for first, *others in (group.values() for group in groups.values()):
        cell = cell_of(first)
        contents = cell.contents()
        if apart and not others and 2 * cell.type.nbytes <= contents.type.nbytes:
            targets.append(Target(cell.read(), [first], alone=True))
        else:
            aliases = (
                [t for r in cell.storage.tensors if (t := r()) is not None]
                if cell.storage
                else [first]
            )
            targets.append(Target(contents, [t for t in aliases if operands.is_unrun(t)]))
    return targets


def realise(
    required: list[Target],
    optional: list[Target],
    writes: list[Leaf],
    joins: bool,
    values: Sequence[Value] = (),
    gradients: int = 0,
    planned: bool = False,
) -> list[Tensor]:
    """Returns the tensors of `values`. If it throws, the last call's writes are dropped."""
    written = {leaf: leaf.pending for leaf in writes if leaf.pending is not None}
    needed = [*(target.value for target in required), *values, *written.values()]
    earlier = state.log.earlier_writes
    for tensor in (tensor for target in optional for tensor in target.tensors):
        cell_of(tensor).wanted = False  # whatever comes of it, no later run tries again
    try:
        tensors, optional = _with_optional(needed, optional, gradients, planned)
    except BaseException:
        for leaf in writes:  # an earlier call's get one more chance
            _set_pending(leaf, earlier.pop(leaf, None))
        raise
    made = iter(tensors)
    results = [(target, next(made)) for target in required]
    asked = [next(made) for _ in values]
    for leaf in writes:
        earlier.pop(leaf, None)
        _set_pending(leaf, None)
    for leaf in written:
        leaf.commit(next(made))
    results += zip(optional, made, strict=True)
    taken: set[int] = set()
    with plain_pytorch():
        for target, tensor in results:  # two tensors of one value must not share their memory
            _attach(target, tensor.clone() if id(tensor) in taken else tensor, joins)
            taken.add(id(tensor))
    return asked


def _with_optional(
    needed: list[Value], optional: list[Target], gradients: int, planned: bool
) -> tuple[list[Tensor], list[Target]]:
    while True:
        roots = [*needed, *(target.value for target in optional)]
        try:
            return _computed(roots, gradients, planned), optional
        except (BudgetError, StaleError) as error:
            if not optional:
                raise
            optional = _fewer(optional, error)
        except Error:  # the last call's own results may raise, and no others that nobody asked for
            own = [target for target in optional if target.value.order > state.last_start]
            if not optional or (not needed and len(own) == len(optional)):
                raise
            optional = own if len(own) < len(optional) else []


def _set_pending(leaf: Leaf, contents: Value | None) -> None:
    leaf.pending = contents
    if contents is None:
        state.log.writes.pop(leaf, None)
        if leaf.storage is not None:
            route_operators(leaf.storage, False)


def retire(tensors: Iterable[Tensor]) -> None:
    """Work on these is no longer recorded for their sake. They become plain, if autograd allows."""
    for tensor in tensors:
        cell = tensor.__dict__.get("_cell")
        if cell is None or cell.real is None or cell.real.lasting:
            continue
        cell.real = cell.real._replace(joins=False)
        if not tensor.requires_grad or tensor.is_leaf:
            _core.attach(tensor, cell.real.tensor, True)
            tensor.__class__ = Tensor
            del tensor._cell  # type: ignore[attr-defined]
            if (storage := leaves.storage_of(tensor)) is not None:
                watch(tensor, storage)
                for leaf in storage.leaves():  # writes now count in this tensor's version
                    if leaf.version is not None:
                        leaf.origin = tensor
                        leaf.version = None if tensor.is_inference() else tensor._version


def _computed(roots: list[Value], gradients: int, planned: bool) -> list[Tensor]:
    if not roots:
        return []
    if gradients and (known := lookahead.finish(roots, gradients)):
        return known
    return compute(roots, _scope_of(roots), gradients, planned)


def _fewer(optional: list[Target], error: Error) -> list[Target]:
    """Without those that cannot be computed, or else without the larger ones."""
    if isinstance(error, StaleError):
        fresh = [target for target in optional if not _is_stale(target)]
        return fresh if len(fresh) < len(optional) else []
    largest = max(target.value.type.nbytes for target in optional)
    return [target for target in optional if 16 * target.value.type.nbytes < largest]


def _is_stale(target: Target) -> bool:
    try:
        check_leaves(Recording([target.value]))
    except StaleError:
        return True
    return False


def _attach(target: Target, tensor: Tensor, joins: bool) -> None:
    value = target.value
    for each in filter(operands.is_unrun, target.tensors):
        cell = cell_of(each)
        if exchange.awaits_backward and exchange.portion is None and each.requires_grad:
            exchange.hides_loss |= cell.type.numel == 1
        kind: TensorType = cell.type.contiguous() if target.alone else cell.type
        if kind.dtype == tensor.dtype:
            view = tensor.as_strided(kind.shape, kind.strides, kind.offset)
        else:
            view = tensor.new_empty(0, dtype=kind.dtype)
            view.set_(tensor.untyped_storage(), kind.offset, kind.shape, kind.strides)
        for op in cell.involutions if not target.alone else ():
            view = view.conj() if op is aten.conj_physical.default else view._neg_view()
        _core.attach(each, view, False)
        cell.real = Real(view, value.scope, joins, whole=tensor)
        cell.value, cell.storage = NO_VALUE, None
    if not joins:
        retire(target.tensors)
    if type(value) is Leaf:
        return
    value.tensor = None  # it is the user's now, who may write it
    if not value.inputs or not value.flags & TRAINING:
        # What is still to be computed from it reads it as it would any tensor of the user's.
        leaf = leaves.leaf_for(tensor, type_of(tensor))
        leaf.scope, leaf.batch_axis = value.scope, 0 if value.type.shape else None
        value.call, value.inputs = find_call(aten.clone.default, (leaf,), {})
        value.__class__, value.flags = Value, value.flags & TRAINING
        leaf.order, value.index = value.order - 1, 0
        for each in target.tensors:
            if type(each) is Tensor and leaf.storage is not None:
                watch(each, leaf.storage)


def _keeping(values: Sequence[Value]) -> list[Tensor]:
    """Also keeps what the code goes on from, or a question in every layer would be quadratic."""
    scope, recording = _scope_of(values), Recording(values)
    held, saved = living()
    held += [tensor for tensor in saved if cell_of(tensor).task == current_task() != -1]
    computed = set(recording.nodes).difference(values)
    shared = {
        cell_of(t).value: None for t in reversed(unrun(held)) if cell_of(t).wanted is not False
    }
    decisions = _decisions(values, computed)
    allowance = MIDWAY * scope.budget._room(recording.device)
    more = []
    for value in dict.fromkeys((*decisions, *shared)):
        if value in computed and value.flags & COSTLY and value.type.nbytes <= allowance:
            allowance -= value.type.nbytes
            more.append(value)
    try:
        tensors = compute([*values, *more], scope)
    except BudgetError:
        if not more:
            raise
        more, tensors = [], compute(values, scope)
    for value, tensor in zip([*values, *more], tensors, strict=True):
        if type(value) is not Leaf:
            value.tensor = tensor
            value.pinned = value in decisions
            scope.budget._kept.add(value)
    return tensors[: len(values)]


def _decisions(values: Sequence[Value], computed: set[Value]) -> dict[Value, None]:
    """The indices and truth values behind these, where they come from floats.

    Another plan may round those floats otherwise, and must not then choose another expert.
    """
    found: dict[Value, None] = {}
    stack = [value for value in values if not value.type.dtype.is_floating_point]
    seen = set(stack)
    while stack:
        value = stack.pop()
        inputs = value.inputs[0].inputs if value.call is None and value.inputs else value.inputs
        if any(each.type.dtype.is_floating_point and each.flags & COSTLY for each in inputs):
            found[value] = None
            continue
        stack += [each for each in inputs if each in computed and each not in seen]
        seen.update(inputs)
    return found


def _survivors(tensors: list[Tensor], taken: int) -> list[Target]:
    """Those that fit. Where a tensor does not, a small view of it still may."""
    chosen = _within(targets_of(tensors), AT_STEP_END, AT_STEP_END, taken)
    kept = {id(tensor) for target in chosen for tensor in target.tensors}
    rest = [targets_of([tensor])[0] for tensor in tensors if id(tensor) not in kept]
    taken += sum(target.value.type.nbytes for target in chosen)
    return chosen + _within([target for target in rest if target.alone], MIDWAY, MIDWAY, taken)


def _writes(training: bool) -> list[Leaf]:
    return [
        w for w in state.log.writes if training or not (w.pending and w.pending.flags & TRAINING)
    ]


def _within(targets: list[Target], each: float, total: float, taken: int = 0) -> list[Target]:
    """Those that fit these shares of the room, the smaller ones first. Their order stays."""
    targets = [target for target in targets if not _is_whole_weight(target.value)]
    if not targets:
        return []
    values = [target.value for target in targets]
    device = max((value.type.device for value in values), key=lambda d: d.type != "cpu")
    scope = _scope_of(values)
    room = scope.budget._room(scope.device or device) - taken
    left, chosen = total * room, set()
    for value in sorted(values, key=lambda value: value.type.nbytes):
        if value.type.nbytes <= max(min(each * room, left), 64):
            left -= value.type.nbytes
            chosen.add(value)
    return [target for target in targets if target.value in chosen]


def _scope_of(values: Iterable[Value]) -> Scope:
    scope = next((value.scope for value in values if value.scope), None) or state.scope
    return scope or (state.last_scope and state.last_scope()) or lazy_scope("auto", None)
