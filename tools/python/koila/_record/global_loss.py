"""How much of the global batch's loss each rank's own is.

A loss is a mean, over samples, tokens or elements. The global one is the ranks' means, each weighed
by what it divides by.
"""

import math
from typing import Any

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
LINEAR = ("add", "sub", "rsub", "neg", "clone", "_to_copy", "stack")


def weigh(loss: Tensor) -> None:
    """All ranks call it, before their backward passes."""
    exchange.abandon()
    is_hidden, exchange.hides_loss = exchange.hides_loss or not is_unrun(loss), False
    own = None if is_hidden else _divisors(cell_of(loss).read())
    exchange.serve(Progress.WAITING)
    everyones: list[Any] = [None] * dist.get_world_size()
    with plain_pytorch():
        dist.all_gather_object(everyones, own, exchange.group)

    if None in everyones:
        raise Error(
            "a sharded model's loss must reach backward() before its memory is used, as by numpy() "
            "or all_reduce(), since its recording says how to weigh the ranks. item() is fine"
        )
    terms = list(zip(*everyones, strict=False))
    portions = [[n / sum(t) if sum(t) else 1 / len(t) for n in t] for t in terms]
    portions = portions or [[1 / len(everyones)] * len(everyones)]
    is_one_ratio = all(all(map(math.isclose, each, portions[0])) for each in portions)
    if not is_one_ratio or any(len(each) != len(terms) for each in everyones):
        raise Error(
            f"the terms of this loss are means over counts that differ among the ranks, {everyones}"
            ", so no one weighting gives the global batch's loss. Give each term a call and a "
            "backward() of its own"
        )
    exchange.portion = portions[0][dist.get_rank()]


def _divisors(value: Value) -> list[float]:
    """One for each term that depends on the batch. A term that is no mean counts as one of 1."""
    node = value.inputs[0] if type(value) is Item and value.inputs else value
    if node.call is None:
        return [1.0]
    name, arguments = node.call.name.removeprefix("aten::"), node.call.named()
    trained = [each for each in node.inputs if each.flags & TRAINING]
    is_scaled = name == "mul" and len(trained) == 1
    if value.type.numel == 1 and (name in LINEAR or node.call.op.is_view or is_scaled):
        return [divisor for each in trained for divisor in _divisors(each)]
    if name == "div" and value.type.numel == 1 and trained == [node.inputs[0]]:
        by = _elements(node.inputs[1], node).item() if node.inputs[1:] else arguments["other"]
        return [divisor * abs(by) for divisor in _divisors(node.inputs[0])]
    if all(map(is_weight, Recording([value], use_kept=False).leaves)):
        return []
    if name.startswith("nll_loss") and arguments["reduction"] == MEAN:
        labels, *weights = (_elements(each, node) for each in node.inputs[1:])
        with plain_pytorch():
            scored = labels[labels != arguments["ignore_index"]]
            return [float(weights[0][scored].sum() if weights else len(scored))]
    takes_reduction = any(each.name == "reduction" for each in node.call.op._schema.arguments)
    if name == "mean" or (takes_reduction and arguments.get("reduction", MEAN) == MEAN):
        return [float(node.inputs[0].type.numel)]
    return [1.0]


def _elements(value: Value, reader: Value) -> Tensor:
    return compute([value], reader.scope)[0]
