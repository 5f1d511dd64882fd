"""Attention that a model spells out: a product, a softmax, and another product.

The compiler fuses those only if nothing else reads the softmax, and PyTorch's backward pass does.
So its three last products become the gradients of the whole, where they are seen to equal those.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from koila._plans.program import Arguments, Program, Var

REGROUPINGS = ("view", "_unsafe_view", "expand", "clone")
LONGEST_CHAIN = 16


class Step(NamedTuple):
    """A recorded call, and the name of the argument that comes from the step before."""

    op: str
    arguments: Arguments
    operand: str


class Attention(NamedTuple):
    operands: tuple[Var, Var, Var]  # queries, transposed keys and values, as the products take them
    weights: Var  # what the values are multiplied by
    steps: list[Step]  # between the products

    def of(self, p: Program, *operands: Var) -> Var:
        x = p.op("bmm", self=operands[0], mat2=operands[1])
        for op, arguments, operand in self.steps:
            x = p.op(op, **arguments | {operand: x})
        return p.op("bmm", self=x, mat2=operands[2])

    def gradient(self, p: Program, by: int, given: Var) -> Var:
        return p.vjp(lambda *operands: self.of(p, *operands), self.operands, [given])[by]


def batched_product(p: Program, a: Arguments) -> Var:
    first, second = a["self"], a["mat2"]
    made = None
    if p.differentiates and "out_dtype" not in a:
        made = _attend(p, first, second) or _gradient(p, first, second)
    return made or p.op("bmm", **a)


def _attend(p: Program, weights: Var, values: Var) -> Var | None:
    softmax, after = _source(weights, "_softmax")
    if softmax is None or _scalings(after):
        return None
    scores, before = _source(_argument(softmax, "self"), "bmm")
    if scores is None:
        return None
    operands = _argument(scores, "self"), _argument(scores, "mat2"), values
    steps = [*before, Step("_softmax", softmax.arguments or {}, "self"), *after]
    attention = p.attentions[softmax] = Attention(operands, weights, steps)
    # As its gradients will have them, so that the two become one node.
    return attention.of(p, *p.marked(operands))


def _gradient(p: Program, first: Var, second: Var) -> Var | None:
    if weights := _transposed(first):
        attention: Attention | None = p.attentions.get(_source(weights, "_softmax")[0])
        if attention and attention.weights is weights:
            return attention.gradient(p, 2, second)
    # The scores' gradient, times the keys, is that of the queries, and the other way round.
    for by, (of_scores, other) in enumerate([(first, second), (second, first)]):
        if found := _attention_behind(p, of_scores):
            behind, given = found
            if _transposed(other) is behind.operands[1 - by]:
                return behind.gradient(p, by, given)
    return None


def _attention_behind(p: Program, of_scores: Var) -> tuple[Attention, Var] | None:
    """That whose scores this is the gradient of, with the gradient of its result."""
    kernel, after = _source(of_scores, "_softmax_backward_data")
    attention = kernel and p.attentions.get(_argument(kernel, "output"))
    if not kernel or not attention:
        return None
    product, before = _source(_argument(kernel, "grad_output"), "bmm")
    if (
        product is None
        or _transposed(_argument(product, "mat2")) is not attention.operands[2]
        or _scalings(before)
        or _scalings(after) != _scalings(attention.steps)[::-1]
        or not all(map(_is_linear, (*before, *after)))
    ):
        return None
    return attention, _argument(product, "self")


def _source(x: Var, op: str, depth: int = LONGEST_CHAIN) -> tuple[Var | None, list[Step]]:
    """The result of `op` that `x` is made from, and the steps from there."""
    if x.op == op:
        return x, []
    for operand in _followed(x) if depth else ():
        source, steps = _source(_argument(x, operand), op, depth - 1)
        if source:
            return source, [*steps, Step(x.op, x.arguments or {}, operand)]
    return None, []


def _followed(x: Var) -> Iterator[str]:
    """The arguments that may hold the scores. A bias that is trained needs their gradient too."""
    a = x.arguments or {}
    if x.op == "add" and a.get("alpha", 1) == 1:
        for scores, bias in (("self", "other"), ("other", "self")):
            if isinstance(a[scores], Var) and isinstance(a[bias], Var) and not a[bias].trains:
                yield scores
    elif isinstance(a.get("self"), Var) and (
        x.op in REGROUPINGS
        or (x.op == "_to_copy" and getattr(a.get("dtype"), "is_floating_point", True))
        or (x.op in ("mul", "div") and type(a["other"]) in (int, float) and len(a) == 2)
        or x.op == "masked_fill"
    ):
        yield "self"


def _scalings(steps: list[Step]) -> list[tuple[str, Any]]:
    """What the steps multiply a gradient by."""
    factors = {"mul": "other", "div": "other", "masked_fill": "mask"}
    return [(op, arguments[factors[op]]) for op, arguments, _ in steps if op in factors]


def _is_linear(step: Step) -> bool:
    return step.op not in ("add", "expand") and step.arguments.get("value", 0) == 0


def _transposed(x: Var) -> Var | None:
    a = x.arguments or {}
    return a["self"] if x.op == "transpose" and (a["dim0"], a["dim1"]) == (1, 2) else None


def _argument(x: Var, name: str) -> Var:
    assert x.arguments is not None
    argument: Var = x.arguments[name]
    return argument
