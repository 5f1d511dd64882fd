"""Computes values: by a plan, but for the calls that no plan can hold, which run whole."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from koila._errors import BudgetError, CaptureError, Error, place_text
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf
from koila._graph.recording import Recording
from koila._graph.values import COSTLY, Item, Value
from koila._plans.budget import Scope
from koila._plans.cache import Account, run_planned, scopes_of
from koila._plans.exchange import exchange
from koila._plans.program import NotPlanned

MAX_UNPLANNED_BYTES = 1 << 20  # of all the values of a question about masks or labels


class StaleError(Error):
    """What a value would be made from is gone."""


class Withheld(Value):
    """Stands for a result that the caller asked not to have."""

    __slots__ = ("name",)
    name: str


def compute(
    roots: Sequence[Value], scope: Scope, gradients: int = 0, planned: bool = False
) -> list[Tensor]:
    """New tensors, but for a value that is kept. Small work needs no plan, unless `planned`."""
    while True:
        lacking = [root.tensor is None or type(root) in (Leaf, Withheld) for root in roots]
        missing = list(itertools.compress(roots, lacking))
        recording = Recording(missing, sum(lacking[:gradients]))
        check_leaves(recording)
        scopes = scopes_of(recording) or [scope]
        try:
            if any(node.call and node.call.whole for node in recording.nodes):
                _run_whole_calls(recording, scopes)
                continue
            if any(type(root) is Item and root.tensor is not None for root in missing):
                continue
            made = iter(_run(recording, scopes, planned) if missing else ())
        except NotPlanned as refusal:
            _give_up_on(list(recording.slots)[refusal.slot], recording, str(refusal))
        except BudgetError:
            kept = [root for root in roots if root.tensor is not None]
            if not [each for each in scopes if each.budget._evict(but=kept)]:
                raise
        else:
            return [next(made) if new else r.tensor for r, new in zip(roots, lacking, strict=True)]


def check_leaves(recording: Recording) -> None:
    for leaf in recording.leaves:
        if type(leaf) is Withheld:
            raise StaleError(f"'{leaf.name}' is not returned: koila.fit's `outputs` leaves it out")
        if type(leaf) is Leaf and leaf.has_changed():
            if leaf in exchange.leaves:
                raise StaleError(
                    "this tensor was never computed, and the other ranks have gone on. Call "
                    "backward() after each call of a sharded model, or once on their sum. If the "
                    "tensor was too large to keep, raise the budget"
                )
            what = "a weight" if leaf.is_weight else f"the input {leaf.name}".rstrip()
            raise StaleError(
                f"this tensor was never computed, and {what} of shape {list(leaf.layout.shape)} "
                "that it is made from has changed since. If it was too large to keep, take what "
                "you need from it before that, or raise the budget. Change no input or weight "
                "between a call and its backward(), or while torch.autocast has cached it"
            )


def run_counted(
    work: Callable[[], Any], name: str, account: Account, input_bytes: int, output_bytes: int
) -> Any:
    """In plain PyTorch, with all that it allocates on the budget's account."""
    held = account.held_bytes + input_bytes - account.prepaid_bytes
    limit = account.memory.bytes()
    with plain_pytorch():
        results = account.memory.run(work, held) if held + output_bytes <= limit else None
    if results is not None:
        return results
    # PyTorch does not say what a kernel takes beside its operands and results.
    required = max(held + input_bytes + 3 * output_bytes, limit + limit // 2)
    raise BudgetError(
        f"{limit} bytes are too few for {name}, which cannot run in chunks. Its operands take "
        f"{input_bytes} bytes, beside {account.held_bytes} that are held. Try budget={required}.",
        required,
    )


def _run(recording: Recording, scopes: list[Scope], planned: bool) -> list[Tensor]:
    with scopes[0].budget._lock:
        account = Account(scopes, recording.leaves, recording.device)
        if not planned and _is_small(recording) and not exchange.joins(recording):
            try:
                return _replay(recording.nodes, recording.roots, {}, account)
            except BudgetError:
                pass
        outputs = run_planned(recording, account)
    with plain_pytorch():
        for index, root in enumerate(recording.roots):  # gradients are summed in float32
            outputs[index] = outputs[index].to(root.type.device, root.type.dtype)
    return outputs


def _is_small(recording: Recording) -> bool:
    total = sum(root.type.nbytes for root in recording.roots)
    for node in recording.nodes:
        if node.call and (node.call.is_product or node.call.seeded):
            return False
        if node.call and not node.call.op.is_view:
            total += sum(kind.nbytes for kind in node.call.results if kind)
    return total <= MAX_UNPLANNED_BYTES


def _replay(
    nodes: Sequence[Value], roots: Sequence[Value], known: dict[Value, Any], account: Account
) -> list[Any]:
    def tensor_of(value: Value) -> Any:
        return known.get(value, value.tensor)

    def work() -> list[Any]:
        for node in nodes:
            operands = [tensor_of(each) for each in node.inputs]
            try:
                results = node.call.run(operands) if node.call else [operands[0][node.index]]
            except Exception as error:
                # As add_note does, which Python 3.10 lacks.
                note = f"It was recorded here:{place_text(node.place)}"
                vars(error).setdefault("__notes__", []).append(note)
                raise
            known[node] = results if node.type is None else results[0].to(node.type.dtype)
        return [_owned(tensor_of(root), root) for root in roots]

    made = set(nodes)
    read = {each for node in nodes for each in node.inputs if each not in made}
    inputs = sum(each.type.nbytes for each in read if each.type)
    last = nodes[-1].call if nodes else None
    outputs = sum(kind.nbytes for kind in last.results if kind) if last else 0
    name = f"{last.name if last else 'a copy'}{place_text(nodes[-1].place if nodes else None)}"
    results: list[Any] = run_counted(work, name, account, inputs, outputs)
    return results


def _owned(tensor: Any, value: Value) -> Any:
    """Contiguous, and on no other tensor's memory."""
    if type(tensor) is list:
        return [each if each is None else each.contiguous() for each in tensor]
    if value.call is None or value.call.op.is_view or value.call.name.startswith("aten::_unsafe"):
        return tensor.new_empty(tensor.shape).copy_(tensor)
    return tensor.resolve_conj().resolve_neg().contiguous()


def _give_up_on(node: Value, recording: Recording, reason: str) -> None:
    assert node.call is not None
    if node.call.seeded:
        raise CaptureError(f"{node.call.name} cannot be planned: {reason}{place_text(node.place)}")
    unknown = "this operator is not supported" in reason
    for each in recording.nodes:
        if each.call and (each.call is node.call or (unknown and each.call.op is node.call.op)):
            each.call.whole = True


def _viewed(value: Value) -> tuple[Value, list[Value]]:
    """The value that it is a view of, and the views on the way."""
    views: list[Value] = []
    while value.tensor is None and value.call and value.call.op.is_view and not value.call.whole:
        views.insert(0, value)
        value = value.inputs[0]
    return value, views


def _run_whole_calls(recording: Recording, scopes: list[Scope]) -> None:
    """Each one's result is kept, and so is what the work up to the next one needs again."""
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for node in recording.nodes:
        for each in node.inputs if not (node.call and node.call.op.is_view) else ():
            readers[_viewed(each)[0].order].append(node.order)
    queue = deque(node for node in recording.nodes if node.call and node.call.whole)
    device, budget = recording.device, scopes[0].budget
    recording.__dict__.clear()  # so that a result is freed after its last reader
    kept: deque[Value] = deque()
    while queue:
        node = queue.popleft()
        until = queue[0].order if queue else float("inf")
        operands = [_viewed(each) for each in node.inputs]
        # Those that are kept are asked for too, or computing the others could evict them.
        missing = list(dict.fromkeys(base for base, _ in operands if type(base) is not Leaf))
        shared = (
            value
            for value in reversed(Recording(missing).nodes)
            if any(node.order < reader <= until for reader in readers.get(value.order, ()))
        )
        more = _worth_keeping(shared, budget._room(device) // 4)
        try:
            known = dict(zip(missing + more, compute(missing + more, scopes[0]), strict=True))
        except BudgetError:
            more, known = [], _operands_of(node, missing, scopes[0])
        for value in more:
            value.tensor = known[value]
            budget._kept.add(value)
        kept.extend(more)
        while sum(value.type.nbytes for value in kept) > budget._room(device) // 4 > 0:
            kept.popleft().tensor = None

        if node.inputs or node.tensor is None:
            bases = list(dict.fromkeys(base for base, _ in operands))
            known |= {base: base.tensor for base in bases if base not in known}
            views = list(dict.fromkeys(view for _, chain in operands for view in chain))
            account = Account(scopes, [b for b in bases if b.tensor is not None], device)
            node.tensor = _replay([*views, node], [node], known, account)[0]
            node.inputs = ()
            budget._kept.add(node)
        del known


def _operands_of(node: Value, missing: list[Value], scope: Scope) -> dict[Value, Any]:
    try:
        return dict(zip(missing, compute(missing, scope), strict=True))
    except BudgetError as error:
        assert node.call is not None
        reason = f"The outputs are the operands of {node.call.name}, which cannot run in chunks:"
        raise BudgetError(
            f"{error}\n{reason}{place_text(node.place)}", error.required_bytes
        ) from None


def _worth_keeping(values: Iterable[Value], allowance: int) -> list[Value]:
    chosen = []
    for value in values:
        if (
            value.type
            and value.flags & COSTLY
            and not value.index
            and value.type.nbytes <= allowance
        ):
            allowance -= value.type.nbytes
            chosen.append(value)
    return chosen
