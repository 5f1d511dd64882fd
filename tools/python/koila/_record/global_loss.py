"""How much of the global batch's loss each rank's own is.

A loss is a mean, over samples, tokens or elements. The global one is the ranks' means, each weighed
by what it divides by.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from koila._errors import Error
from koila._graph.keys import plain_pytorch
from koila._graph.recording import Recording, is_weight
from koila._graph.values import TRAINING, Item, Value
from koila._plans.compute import compute
from koila._plans.exchange import Progress, exchange
from koila._record.cells import cell_of
from koila._record.operands import is_unrun

MEAN = 1  # ATen's number for that reduction
LINEAR = ("add", "sub", "rsub", "neg", "clone", "_to_copy", "nan_to_num", "_unsafe_view")


class Term(NamedTuple):
    """A sum over the batch, divided by a count and multiplied by a factor."""

    divisor: float = 1.0
    factor: float = 1.0


def weigh(loss: Tensor) -> None:
    """All ranks call it, before their backward passes."""
    exchange.abandon()
    own: list[Term] | Error
    try:
        is_hidden, exchange.hides_loss = exchange.hides_loss or not is_unrun(loss), False
        if is_hidden:
            raise Error(
                "a sharded model's loss must reach backward() before its memory is used, as by "
                "numpy() or all_reduce(), since its recording says how to weigh the ranks. item() "
                "is fine"
            )
        own = [term for term in _terms(cell_of(loss).read()) if term.factor]
    except Error as error:
        own = error
    exchange.serve(Progress.WAITING)
    everyones: list[Any] = [None] * dist.get_world_size()
    with plain_pytorch():
        dist.all_gather_object(everyones, own, exchange.group)
    for each in everyones:
        if isinstance(each, Error):
            raise each
    exchange.portion = _portions(everyones)[dist.get_rank()]


def _portions(everyones: list[list[Term]]) -> list[float]:
    by_term = list(zip(*everyones, strict=False))
    counts = [[each.divisor for each in term] for term in by_term]
    portions = [[n / sum(each) for n in each] for each in counts if sum(each)]
    portions = portions or [[1 / len(everyones)] * len(everyones)]
    is_one_ratio = all(all(map(math.isclose, each, portions[0])) for each in portions)
    if not is_one_ratio or any(len(each) != len(by_term) for each in everyones):
        raise Error(
            "the terms of this loss are means over counts that differ among the ranks, "
            f"{[[term.divisor for term in each] for each in everyones]}, so no one weighting gives "
            "the global batch's loss. Give each term a call and a backward() of its own"
        )
    for factors in ([each.factor for each in term] for term in by_term):
        if not math.isclose(min(factors), max(factors)):
            raise Error(
                f"this loss is multiplied by a number that differs among the ranks, {factors}. If "
                "it makes a sum a mean, divide by the count instead. If it weighs samples, give it "
                "a batch dimension"
            )
    return portions[0]


def _terms(loss: Value) -> Iterator[Term]:
    """Those that depend on the batch. Each path from the loss ends where it stops being linear."""
    stack = [(loss, Term(), False)]
    while stack:
        value, term, is_summed = stack.pop()
        is_scalar = not value.type.shape or (value.type.numel == 1 and not is_summed)
        node = _maker(value)
        if node.call is None:
            yield term
            continue
        name = node.call.name.removeprefix("aten::")
        trained = [each for each in node.inputs if each.flags & TRAINING]
        if name in ("mul", "div") and trained[1:]:
            trained = [each for each in trained if not _is_of_weights(each)]
        others = [each for each in node.inputs if each not in trained]
        by_number = is_scalar or not any(each.type.shape for each in others)
        passes_on = (name in LINEAR or node.call.op.is_view) and (is_scalar or len(trained) == 1)

        if name == "mul" and len(trained) == 1:
            factor = term.factor * (_number(node, others) if by_number else 1)
            stack.append((trained[0], term._replace(factor=factor), is_summed))
        elif name == "div" and trained == [node.inputs[0]] and by_number:
            divisor = term.divisor * abs(_number(node, others))
            stack.append((trained[0], term._replace(divisor=divisor), is_summed))
        elif name in ("sum", "mean") and (is_scalar or _reduces_batch(node)):
            count = node.inputs[0].type.numel // value.type.numel if name == "mean" else 1
            stack.append((node.inputs[0], term._replace(divisor=term.divisor * count), True))
        elif passes_on or (name in ("stack", "cat") and all(e.type.numel == 1 for e in trained)):
            stack += [(each, term, is_summed) for each in trained]
        elif not _is_of_weights(value):
            yield term._replace(divisor=term.divisor * _count_of(value))


def _maker(value: Value) -> Value:
    return value.inputs[0] if type(value) is Item and value.inputs else value


def _number(node: Value, others: list[Value]) -> float:
    """That it multiplies or divides by. One that is made of weights is the same on every rank."""
    assert node.call is not None
    if not others:
        return float(node.call.named()["other"])
    return 1.0 if others[0].flags & TRAINING else float(_elements(others[0], node))


def _reduces_batch(node: Value) -> bool:
    assert node.call is not None
    dims = node.call.named().get("dim")
    return not dims or any(dim in (0, -len(node.inputs[0].type.shape)) for dim in dims)


def _is_of_weights(value: Value) -> bool:
    return all(map(is_weight, Recording([value], use_kept=False).leaves))


def _count_of(value: Value) -> float:
    """What a loss function has divided by. Any other value must be of single samples."""
    node = _maker(value)
    assert node.call is not None
    name, arguments = node.call.name.removeprefix("aten::"), node.call.named()
    if any(each.name == "reduction" for each in node.call.op._schema.arguments):
        if arguments.get("reduction", MEAN) != MEAN:
            return 1
        if not name.startswith("nll_loss"):
            return node.inputs[0].type.numel
        labels, *weights = (_elements(each, node) for each in node.inputs[1:])
        with plain_pytorch():
            scored = labels[labels != arguments["ignore_index"]]
            return float(weights[0][scored].sum() if weights else len(scored))
    if name != "dot" and _is_of_totals(value):
        raise Error(
            f"this loss takes {name} of a rank's whole batch, so no weighting of the ranks gives "
            "the global batch's loss. Compute it for each sample, and end with mean() or sum()"
        )
    return 1


def _is_of_totals(value: Value) -> bool:
    """It has no dimensions, because a reduction has removed them."""
    stack, seen = [value], set()
    while stack:
        if (value := stack.pop()).type.shape or value in seen or _is_of_weights(value):
            continue
        seen.add(value)
        node = _maker(value)
        trained = [each for each in node.inputs if each.flags & TRAINING]
        if node.call and not node.call.op.is_view and any(e.type.numel > 1 for e in trained):
            return True
        stack += trained
    return False


def _elements(value: Value, reader: Value) -> Tensor:
    return compute([value], reader.scope)[0]
