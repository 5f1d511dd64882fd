"""koila.dry_run, which plans a step from shapes alone."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from koila import _core
from koila._errors import Error
from koila._fit import Optimizer, Results, _fitted, optimizer_of
from koila._graph.types import type_of
from koila._plans.budget import HOST, LEAST_SPILLED_BYTES, Budget, Scope
from koila._plans.cache import Planned
from koila._plans.packed import tensors_inside
from koila._plans.plan import Plan
from koila._record.operands import is_foreign
from koila._spill import outgoing
from koila._views import View


def dry_run(
    model: nn.Module,
    step: Callable[[Any], object],
    budget: int | str,
    *,
    optimizer: Optimizer | torch.optim.Optimizer | None = None,
    spill: str | os.PathLike[str] | None = None,
    device: str = "cpu",
) -> Plan:
    """Returns the plan that `koila.fit` would run, and runs nothing. `model` does not change.

    Args:
        model: a module, which may be on the meta device. No weight is read.
        step: it is given the fitted model, calls it on inputs on the CPU, and then `backward()`.
        budget: bytes, or a size such as "7GiB".
        optimizer: as for koila.fit.
        spill: as for koila.fit. A folder need not exist.
        device: "cpu" or "cuda", which this machine need not have.
    """
    size, place = Budget(budget), os.fspath(spill or "")
    if size._is_relative:
        raise Error(f"a dry run measures no device, so give it a size in place of {budget!r}")
    if device not in ("cpu", "cuda"):
        raise Error(f'a dry run is for "cpu" or "cuda", not {device!r}')
    if place == HOST and device == "cpu":
        raise Error('spill="host" is for a GPU. On the CPU, name a folder')
    module = model._koila[0] if isinstance(model, View) else model
    scope = Scope(type(module).__name__, module, size, optimizer_of(optimizer), {}, place)
    limit = size._memory(torch.device("cpu")).bytes()
    leaving = outgoing(scope, limit, device == "cuda") if place or device == "cuda" else []
    scope.module, scope.dry_device = _blank_copy(module, leaving), device
    scope.spill = place or (HOST if leaving else "")
    scope.spills_gradients = any(each.requires_grad for each in leaving)
    try:
        step(_fitted(scope, Results(True, None)))
    except Planned as planned:
        plan: Plan = planned.args[0]
        return plan
    raise Error("the step never ran the model: it must call backward(), or use torch.no_grad()")


def _blank_copy(module: nn.Module, spilled: list[Tensor]) -> nn.Module:
    """Its weights are memory that nothing touches. Buffers that have elements keep them."""
    outside = {id(t) for each in spilled for t in (each, *tensors_inside(each))}
    weights = list(module.parameters())
    inner = [t for each in weights for t in tensors_inside(each)]
    blanks = [*inner, *weights, *(each for each in module.buffers() if each.is_meta)]
    memo: dict[int, Any] = {}
    for tensor in blanks:
        if id(tensor) not in memo and not is_foreign(type(tensor)):
            data = _blank(tensor, id(tensor) in outside and tensor.nbytes >= LEAST_SPILLED_BYTES)
            memo[id(tensor)] = Tensor._make_subclass(type(tensor), data, tensor.requires_grad)
    for tensor in blanks:
        if not is_foreign(type(tensor)):
            vars(memo[id(tensor)]).update(copy.deepcopy(vars(tensor), memo))
    return copy.deepcopy(module, memo)


def _blank(like: Tensor, is_spilled: bool) -> Tensor:
    if not is_spilled:
        made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
        return made if isinstance(like, nn.Parameter) or like.nbytes > 1 << 16 else made.zero_()
    memory = _core.blank_tensor(type_of(like).extent * like.itemsize).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory, 0, like.shape, like.stride())
