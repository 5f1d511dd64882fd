"""Divides a module's weights among the ranks. Its own code still sees them whole."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import optimizer as hooks

from koila._errors import Error
from koila._graph.keys import plain_pytorch
from koila._plans.budget import Scope
from koila._plans.exchange import Share, exchange, rows_of
from koila._record.cells import cell_of
from koila._record.deferred import defer
from koila._record.recorder import record
from koila._record.state import state


def shard(scope: Scope, optimizer: object) -> None:
    """Each parameter becomes a DTensor on the host, as FSDP's are."""
    if not (dist.is_available() and dist.is_initialized()):
        raise Error("shard=True needs torch.distributed.init_process_group() first")
    for name, weight in scope.module.named_parameters():
        if type(weight) is not nn.Parameter and weight.requires_grad:
            raise Error(f"{name} is a {type(weight).__name__}, which cannot be sharded")

    for name, weight in list(scope.module.named_parameters()):
        if type(weight) is nn.Parameter:
            scope.shares[len(exchange.shares)] = share = Share(name, _share_of(weight))
            exchange.shares.append(weakref.ref(share))
            weight._koila_share = weakref.ref(share)  # type: ignore[attr-defined]
            weight.data = weight.new_empty(0)
    for module in scope.module.modules():
        for name, each in module._parameters.items():
            if hasattr(each, "_koila_share"):
                module._parameters[name] = each._koila_share().parameter  # type: ignore[union-attr]
    scope.module.cpu()
    scope.spills_gradients = True
    exchange.scopes.add(scope)
    if isinstance(optimizer, torch.optim.Optimizer):
        _before_step(optimizer)


def _share_of(weight: nn.Parameter) -> nn.Parameter:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    rows = rows_of(weight.detach(), dist.get_rank(), dist.get_world_size())
    local = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
    strides = torch.empty(weight.shape, device="meta").stride()
    placement = Shard(0) if weight.dim() else Replicate()
    divided = DTensor.from_local(local, _mesh(), [placement], shape=weight.shape, stride=strides)
    return nn.Parameter(divided, weight.requires_grad)


@functools.cache
def _mesh() -> Any:
    """The rounds have a group of their own, so that they meet none of the user's collectives."""
    from torch.distributed.device_mesh import DeviceMesh

    exchange.group = dist.new_group(backend="gloo")
    hooks.register_optimizer_step_pre_hook(_before_step)
    return DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu")


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """One that was made before `koila.fit` gets the shares in place of the weights."""
    exchange.expire()
    for group in optimizer.param_groups:
        for index, weight in enumerate(group["params"]):
            if hasattr(weight, "_koila_share") and (share := weight._koila_share()):
                if optimizer.state.get(weight):
                    raise Error(
                        "this optimiser has state for whole weights. Make it after koila.fit"
                    )
                group["params"][index] = share.parameter


class Gather(torch.autograd.Function):
    """Autograd ends here, and the exchange gives the shares their gradients."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, number: int, scope: Scope) -> Tensor:
        ctx.number = number
        state.flags = 0
        value = record(torch.ops.aten.clone.default, exchange.leaf_for(number))
        value.scope = scope
        return defer(value, value.type)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        if torch.is_grad_enabled():
            raise Error("a sharded model has no second derivatives")
        own = gradient.clone(memory_format=torch.contiguous_format)
        exchange.gradients[cell_of(own).contents()] = ctx.number, own
        return None, None, None


@contextlib.contextmanager
def whole_weights(scope: Scope) -> Iterator[None]:
    """For the time of a call. One inside another finds them whole already."""
    numbers = {id(share.parameter): number for number, share in scope.shares.items()}
    places = [
        (module._parameters, name, weight)
        for module in (scope.module.modules() if numbers else ())
        for name, weight in module._parameters.items()
        if weight is not None and id(weight) in numbers
    ]
    wholes = {}
    for key, weight in {id(weight): weight for _, _, weight in places}.items():
        with plain_pytorch():
            anchor = torch.zeros((), device="cpu", requires_grad=weight.requires_grad)
        wholes[key] = whole = Gather.apply(anchor, numbers[key], scope)  # type: ignore[no-untyped-call]
        cell_of(whole).wanted = False
        exchange.awaits_backward |= whole.requires_grad
    for parameters, name, weight in places:
        parameters[name] = wholes[id(weight)]
    given = {numbers[key]: (cell_of(each), cell_of(each).value) for key, each in wholes.items()}
    try:
        yield
    finally:
        for parameters, name, weight in places:
            parameters[name] = weight
    for number, (cell, value) in given.items():
        if cell.real is not None or cell.read() is not value:
            raise Error(
                f"the model has written {scope.shares[number].name} or taken its memory, and a "
                "sharded weight would lose that. Change it outside the model, or make it a buffer"
            )
