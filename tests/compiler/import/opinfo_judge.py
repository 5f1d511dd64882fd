"""What PyTorch gives for a case, and whether Koila's result is that."""

from collections.abc import Sequence
from functools import cached_property

import torch
from aten_calls import Function, Run, tensors_in
from torch import Tensor

Results = dict[str, Tensor]  # named as `replay` names them

# The spacing of numbers near 1. Koila's own elementary functions are good to a few of float32's.
SPACING = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def evaluate(
    function: Function, inputs: Sequence[Tensor], given: dict[int, Tensor] | None = None
) -> tuple[Results, dict[int, Tensor]]:
    """Outputs and gradients, and the outputs' own gradients, which are drawn unless `given`."""
    # Some functions write to their arguments.
    outputs = tensors_in(function(*(x if x.requires_grad else x.clone() for x in inputs)))
    results = {f"output/y{i}": y.detach() for i, y in enumerate(outputs)}
    if given is None:
        given = {
            i: torch.empty(y.shape, dtype=y.dtype).uniform_(-1, 1)
            for i, y in enumerate(outputs)
            if y.requires_grad
        }
    variables = {f"grad/x{i}": x for i, x in enumerate(inputs) if x.requires_grad}
    if given:
        roots = [outputs[i] for i in given]
        seeds = [seed.to(root.dtype) for seed, root in zip(given.values(), roots, strict=True)]
        gradients = torch.autograd.grad(roots, list(variables.values()), seeds, allow_unused=True)
        named = zip(variables, gradients, strict=True)
        results |= {name: g.to_dense() for name, g in named if g is not None and g.numel()}
    return results, given


def largest_of(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


def is_plainly_right(got: Tensor, wanted: Tensor) -> bool:
    if not wanted.is_floating_point():
        return torch.equal(got, wanted)
    return torch.equal(got, wanted) or torch.allclose(
        got, wanted, rtol=2 * SPACING[wanted.dtype], atol=0, equal_nan=True
    )


class Judge:
    """For one run. It computes further references only where an element needs them."""

    def __init__(self, function: Function, run: Run, wanted: Results) -> None:
        self.function, self.run, self.wanted = function, run, wanted
        self.spacing = max(SPACING.get(x.dtype, 0) for x in (*wanted.values(), *run.inputs))

    def in_float64(self, run: Run, stand_in: float | None = None) -> Results:
        def widened(x: Tensor) -> Tensor:
            wide = x.detach().double()
            if stand_in is not None:
                wide = wide.nan_to_num(stand_in, stand_in, -stand_in)
            return wide.requires_grad_(x.requires_grad)

        inputs = [widened(x) if x.is_floating_point() else x for x in run.inputs]
        try:
            return evaluate(self.function, inputs, run.output_gradients)[0]
        except Exception:  # PyTorch has it only for narrower types
            return evaluate(self.function, run.inputs, run.output_gradients)[0]

    @cached_property
    def exact(self) -> Results:
        return self.in_float64(self.run)

    @cached_property
    def nearby(self) -> list[tuple[Results, Results]]:
        """PyTorch's and float64's results for inputs that round differently."""
        pairs = []
        for scale in torch.linspace(0.9, 0.99, 8).tolist():
            inputs = [
                (x.detach() * scale).requires_grad_() if x.requires_grad else x
                for x in self.run.inputs
            ]
            results, given = evaluate(self.function, inputs)
            pairs.append((results, self.in_float64(Run(inputs, given))))
        return pairs

    @cached_property
    def with_stand_ins(self) -> list[Results]:
        """With numbers in place of infinities and NaN."""
        return [self.in_float64(self.run, x) for x in (0.3, -70, 9000)]

    def near(self, key: str, got: Tensor, target: Tensor, own_error: float) -> Tensor:
        """Within two roundings of the element, plus two of an ordinary term of a sum that may
        cancel, plus twice PyTorch's own error."""
        term = min(largest_of(self.exact[key]), 1)
        floor = min(self.spacing, SPACING[torch.float32])
        margin = 2 * (self.spacing * term + floor + own_error)
        return torch.isclose(got.double(), target.double(), 2 * self.spacing, margin, True)

    def wrong_elements(self, key: str, got: Tensor) -> Tensor:
        wanted, exact = self.wanted[key], self.exact[key]
        if not wanted.is_floating_point():
            return (got != wanted) & (got != exact)

        def far(error: float) -> Tensor:
            if key.startswith("output/"):
                # At a jump, such as floor's, PyTorch's error is as large as the result.
                error = min(error, 64 * self.spacing * max(largest_of(exact), 1))
            targets = (wanted, exact, exact.to(wanted.dtype))
            return ~torch.stack([self.near(key, got, x, error) for x in targets]).any(0)

        error = largest_of(wanted.double() - exact)
        wrong = far(error)
        if key.startswith("grad/"):
            # Either is an overflow to an optimiser, and the order of the terms decides which.
            wrong &= got.isfinite() | wanted.isfinite()
        if (wrong & ~wanted.isfinite()).any():
            # Some of PyTorch's kernels make NaN of 0 * inf or inf / inf where an element does not
            # depend on that input at all. The number that it is for any input is right too.
            rounding = max(error, self.spacing * largest_of(self.with_stand_ins[0][key]))
            same = [self.near(key, got, each[key], rounding) for each in self.with_stand_ins]
            wrong &= wanted.isfinite() | ~torch.stack(same).all(0)
        if wrong.any():
            # PyTorch's roundings may have cancelled by luck.
            wrong &= far(max(largest_of(a[key].double() - b[key]) for a, b in self.nearby))
        return wrong
