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


class Path(NamedTuple):
    """What lies between the loss and a value."""

    means: float = 1.0  # the product of their counts
    divisor: float = 1.0
    factor: float = 1.0
    reduction: str = ""  # the last one

    def term(self) -> Term:
        """What a sum is divided by is its count. A mean has its count already."""
        if not self.factor:
            return Term(0, 0)
        if self.reduction == "mean":
            return Term(self.means, self.factor / self.divisor if self.divisor else math.inf)
        return Term(self.means * self.divisor, self.factor)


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
        own = list(_terms(cell_of(loss).read()))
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
    """A rank whose terms are all zero or over nothing has no part, whatever its loss looks like."""
    most = max(map(len, everyones))
    everyones = [own if any(t.divisor for t in own) else [Term(0)] * most for own in everyones]
    by_term = list(zip(*everyones, strict=False))
    counts = [[each.divisor for each in term] for term in by_term]
    portions = [[n / sum(each) for n in each] for each in counts if sum(each)]
    portions = portions or [[1 / len(everyones)] * len(everyones)]
    is_one_ratio = all(all(map(_is_close, each, portions[0])) for each in portions)
    if not is_one_ratio or any(len(each) != len(by_term) for each in everyones):
        raise Error(
            "the terms of this loss are means over counts that differ among the ranks, "
            f"{[[term.divisor for term in each] for each in everyones]}, so no one weighting gives "
            "the global batch's loss. Give each term a call and a backward() of its own"
        )
    for factors in ([each.factor for each in term if each.divisor] for term in by_term):
        if factors and not _is_close(min(factors), max(factors)):
            raise Error(
                f"this loss is scaled by a number that differs among the ranks, {factors}. For a "
                "mean, divide a sum by the count. To weigh samples, give the number a batch "
                "dimension"
            )
    return portions[0]


def _terms(loss: Value) -> Iterator[Term]:
    """Those that depend on the batch. Each path from the loss ends where it stops being linear."""
    stack = [(loss, Path())]
    while stack:
        value, path = stack.pop()
        is_scalar = not value.type.shape or (value.type.numel == 1 and not path.reduction)
        node = _maker(value)
        if node.call is None:
            yield path.term()
            continue
        name = node.call.name.removeprefix("aten::")
        trained = _trained_inputs(node)
        if name in ("mul", "div") and trained[1:]:
            trained = [e for e in trained if _has_gradient(e) and not _is_of_weights(e)]
        others = [each for each in node.inputs if each not in trained]
        by_number = is_scalar or not any(each.type.shape for each in others)

        if name == "mul" and len(trained) == 1:
            factor = path.factor * (_number(node, others) if by_number else 1)
            stack.append((trained[0], path._replace(factor=factor)))
        elif name == "div" and trained == [node.inputs[0]] and by_number:
            divisor = path.divisor * abs(_number(node, others))
            stack.append((trained[0], path._replace(divisor=divisor)))
        elif name in ("sum", "mean") and (is_scalar or _reduces_batch(node)):
            count = node.inputs[0].type.numel // value.type.numel if name == "mean" else 1
            stack.append((node.inputs[0], path._replace(means=path.means * count, reduction=name)))
        elif (name in LINEAR or node.call.op.is_view) and (is_scalar or len(trained) == 1):
            stack += [(each, path) for each in trained]
        elif name == "stack" and not any(each.type.shape for each in trained):
            stack += [(each, path) for each in trained]
            if path.reduction == "mean":  # of terms or of samples, so both must give one weighting
                yield path.term()
        elif not _is_of_weights(value):
            if (mean := _count_of(value)) is not None:
                path = path._replace(means=path.means * mean, reduction="mean")
            yield path.term()


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)  # counts may have been summed in float32


def _has_gradient(value: Value) -> bool:
    """A count of predictions is made from weights too, but by way of whole numbers."""
    stack, seen = [value], set()
    while stack:
        value = stack.pop()
        if value not in seen and (value.type is None or value.type.dtype.is_floating_point):
            seen.add(value)
            trained = _trained_inputs(value)
            if not trained:
                return True
            stack += trained
    return False


def _trained_inputs(value: Value) -> list[Value]:
    return [each for each in value.inputs if each.flags & TRAINING]


def _maker(value: Value) -> Value:
    return value.inputs[0] if type(value) is Item and value.inputs else value


def _number(node: Value, others: list[Value]) -> float:
    """That it multiplies or divides by. One that is made of weights is the same on every rank."""
    assert node.call is not None
    if not others:
        return next(float(each) for each in node.call.args if isinstance(each, int | float))
    is_trained = others[0].flags & TRAINING and _is_of_weights(others[0])
    return 1.0 if is_trained else float(_elements(others[0], node))


def _reduces_batch(node: Value) -> bool:
    assert node.call is not None
    dims = node.call.named().get("dim")
    return not dims or any(dim in (0, -len(node.inputs[0].type.shape)) for dim in dims)


def _is_of_weights(value: Value) -> bool:
    return all(map(is_weight, Recording([value], use_kept=False).leaves))


def _count_of(value: Value) -> float | None:
    """What a loss function has divided by, if it has. Any other value must be of single samples."""
    node = _maker(value)
    assert node.call is not None
    name, arguments = node.call.name.removeprefix("aten::"), node.call.named()
    if any(each.name == "reduction" for each in node.call.op._schema.arguments):
        if arguments.get("reduction", MEAN) != MEAN:
            return None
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
    return None


def _is_of_totals(value: Value) -> bool:
    """It has no dimensions, because a reduction has removed them."""
    stack, seen = [value], set()
    while stack:
        if (value := stack.pop()).type.shape or value in seen or _is_of_weights(value):
            continue
        seen.add(value)
        node = _maker(value)
        trained = _trained_inputs(node)
        if node.call and not node.call.op.is_view and any(e.type.numel > 1 for e in trained):
            return True
        stack += trained
    return False


def _elements(value: Value, reader: Value) -> Tensor:
    return compute([value], reader.scope)[0]
