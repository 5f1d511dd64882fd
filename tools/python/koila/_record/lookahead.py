"""Runs a whole step as soon as it reads its loss, if earlier steps that began alike went on alike.

The results are held back. Each is handed out only for a recording that is the one that was guessed,
on the same tensors, so a wrong guess costs time and nothing else.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from koila._errors import Error
from koila._graph.leaves import Leaf, leaf_for
from koila._graph.recording import Recording
from koila._graph.types import type_of
from koila._graph.values import TRAINING, Value
from koila._plans.budget import Scope
from koila._plans.cache import Account, family_of, is_tuned, plan_for, run, scopes_of
from koila._plans.compute import check_leaves
from koila._plans.exchange import exchange
from koila._plans.program import NotPlanned
from koila._record.operands import guard
from koila._record.state import state

MAX_READS = 32  # in a step. A model that asks for more has sizes that depend on its data
MAX_PATTERNS = 8


class Part(NamedTuple):
    """A read, or the backward pass, and where its leaves, numbers and roots lie in the step's."""

    key: Hashable
    leaves: list[int]
    numbers: list[int]
    roots: list[int]


class Pattern(NamedTuple):
    key: Hashable
    parts: list[Part]
    numbers: tuple[Any, ...]
    sources: list[str | weakref.ref[Tensor] | None]  # of each leaf: an argument's name, or itself
    scopes: list[weakref.ref[Scope]]
    device: torch.device
    repeats: bool


class Guess(NamedTuple):
    parts: list[Part]
    leaves: list[Value]
    numbers: list[Any]
    results: list[Tensor]


@dataclass
class Lookahead:
    patterns: dict[Hashable, Pattern] = field(default_factory=dict)  # by the first read's key
    reads: list[Recording] = field(default_factory=list)  # of this step
    guess: Guess | None = None


def forget_step() -> None:
    """No backward pass has followed its reads."""
    if (known := state.log.lookahead) is not None:
        if known.guess is not None:
            known.patterns.pop(known.guess.parts[0].key, None)
        known.reads, known.guess = [], None


def read(values: Sequence[Value]) -> list[Tensor] | None:
    known: Lookahead = state.log.lookahead or Lookahead()
    state.log.lookahead = known
    if not any(value.flags & TRAINING for value in values) or len(known.reads) > MAX_READS:
        return None
    recording = Recording(values, use_kept=False)
    if exchange.awaits_backward:  # gradients that other ranks have cannot be taken back
        return None
    known.reads.append(recording)
    if len(known.reads) == 1:
        pattern = known.patterns.get(recording.key)
        known.guess = _guess(pattern, recording) if pattern and pattern.repeats else None
    results = _guessed(known, recording, len(known.reads) - 1)
    for value, tensor in zip(values, results or (), strict=False):
        value.tensor = tensor
    return results


def finish(roots: Sequence[Value], gradients: int) -> list[Tensor] | None:
    known: Lookahead | None = state.log.lookahead
    if known is None or not known.reads:
        return None
    reads, last = known.reads, Recording(roots, gradients, use_kept=False)
    results = _guessed(known, last, len(reads))
    known.reads, known.guess = [], None
    if results is None and len(reads) <= MAX_READS:
        _learn(known, [*reads, last])
    return results


def _guessed(known: Lookahead, recording: Recording, position: int) -> list[Tensor] | None:
    guess = known.guess
    if guess is None:
        return None
    part = guess.parts[position] if position < len(guess.parts) else None
    if (
        part is None
        or recording.key != part.key
        or recording.leaves != [guess.leaves[index] for index in part.leaves]
        or list(recording.numbers) != [guess.numbers[index] for index in part.numbers]
    ):
        known.guess = None
        return None
    check_leaves(recording)
    tensors = (guess.results[index] for index in part.roots)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return [
            t.to(r.type.device, r.type.dtype) for t, r in zip(tensors, recording.roots, strict=True)
        ]


def _guess(pattern: Pattern, first: Recording) -> Guess | None:
    scopes = [scope for reference in pattern.scopes if (scope := reference())]
    given = dict(zip(pattern.parts[0].leaves, first.leaves, strict=True))
    found = [given.get(i) or _leaf_from(each, scopes) for i, each in enumerate(pattern.sources)]
    leaves = [leaf for leaf in found if leaf is not None]
    if len(leaves) < len(found) or len(scopes) < len(pattern.scopes):
        return None
    numbers = list(pattern.numbers)
    for position, number in zip(pattern.parts[0].numbers, first.numbers, strict=True):
        numbers[position] = number
    with scopes[0].budget._lock:
        account = Account(scopes, leaves, pattern.device)
        for plan in family_of(account.budget, pattern.key).plans:
            expected = plan._expected([leaf.type.shape for leaf in leaves], numbers)
            if expected is None or not is_tuned(plan, account):
                continue
            if [expected[i] for i in pattern.parts[0].numbers] == list(first.numbers):
                try:
                    results = run(plan, [leaf.tensor for leaf in leaves], expected, account)
                except Error:  # the step will meet it again, if the guess was right
                    return None
                return Guess(pattern.parts, leaves, expected, results)
    return None


def _leaf_from(source: str | weakref.ref[Tensor] | None, scopes: list[Scope]) -> Value | None:
    if isinstance(source, str):
        return next((s.arguments[source] for s in scopes if source in s.arguments), None)
    if source is None or (tensor := source()) is None:
        return None
    with torch._C.DisableTorchFunction():
        leaf = leaf_for(tensor, type_of(tensor))
        guard(leaf)
    return leaf


def _learn(known: Lookahead, recordings: list[Recording]) -> None:
    """Makes the whole step's plan the second time that it is seen."""
    *reads, last = recordings
    roots = [*last.roots, *(root for each in reads for root in each.roots)]
    step = Recording(roots, last.gradients, use_kept=False)
    scopes, ranges = scopes_of(step), step.number_ranges()
    if not scopes or any(node.call and node.call.whole for node in step.nodes):
        return
    if any(value not in ranges for each in recordings for value in each.slots):
        return  # some of it has been computed for good
    parts, start = [], len(last.roots)
    for each in recordings:
        count = len(each.roots)
        slots = list(range(count) if each is last else range(start, start + count))
        start += count
        positions = [position for value in each.slots for position in ranges[value]]
        if len(positions) != len(each.numbers):
            return
        parts.append(Part(each.key, [step.slots[leaf] for leaf in each.leaves], positions, slots))

    earlier = known.patterns.pop(reads[0].key, None)
    first = set(reads[0].leaves)
    repeats = (
        earlier is not None
        and earlier.key == step.key
        and all(
            leaf in first or _leaf_from(source, scopes) is leaf
            for leaf, source in zip(step.leaves, earlier.sources, strict=True)
        )
    )
    with scopes[0].budget._lock:
        account = Account(scopes, step.leaves, step.device)
        family_of(account.budget, step.key).observe(step) if not repeats else None
        try:
            repeats = repeats and plan_for(step, account) is not None
        except (Error, NotPlanned):
            repeats = False
    sources = [(e.name or weakref.ref(e.origin)) if type(e) is Leaf else None for e in step.leaves]
    references = [weakref.ref(scope) for scope in scopes]
    pattern = Pattern(step.key, parts, step.numbers, sources, references, step.device, repeats)
    known.patterns[reads[0].key] = pattern
    if len(known.patterns) > MAX_PATTERNS:
        del known.patterns[next(iter(known.patterns))]
