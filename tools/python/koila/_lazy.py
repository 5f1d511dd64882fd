"""koila.lazy, for code that has no module to fit."""

from typing import Any

import torch
from torch import Tensor

from koila._errors import Error
from koila._fit import Optimizer, check_optimizer
from koila._graph.calls import is_dense_tensor
from koila._plans.budget import Budget, Scope, lazy_scope
from koila._record import evaluate
from koila._record.cells import Real
from koila._record.deferred import Deferred, stand_in
from koila._record.operands import value_of
from koila._record.scopes import begin_step


class Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, scope: Scope, batch: int | None) -> Tensor:
        value_of(tensor)  # which tells autograd where the recorded part of its graph ends
        plain = tensor.detach()
        return stand_in(Real(plain, scope, True, True, plain, batch))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def lazy(
    *tensors: Tensor,
    batch: int | None = 0,
    budget: int | str | Budget = "auto",
    optimizer: Optimizer | None = None,
) -> Any:
    """Returns deferred tensors on the same memory: one, or a tuple of several.

    All that is computed from them runs inside the budget, as it would in a fitted module.

    Args:
        tensors: a step's inputs.
        batch: their axis that is the batch, or None.
        budget: as for koila.fit.
        optimizer: as for koila.fit.
    """
    check_optimizer(optimizer)
    for tensor in tensors:
        if not is_dense_tensor(tensor):
            raise TypeError(f"koila.lazy takes dense tensors, not a {type(tensor).__name__}")
        if batch is not None and tensor.dim() and not -tensor.dim() <= batch < tensor.dim():
            raise Error(f"a tensor of shape {list(tensor.shape)} has no axis {batch} for the batch")
    scope = lazy_scope(budget, optimizer)
    begin_step(scope)
    evaluate.settle(training=False)
    made = [t if type(t) is Deferred else Defer.apply(t, scope, batch) for t in tensors]  # type: ignore[no-untyped-call]
    return made[0] if len(made) == 1 else tuple(made)
