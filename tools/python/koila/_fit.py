"""koila.fit, and the module that it returns."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, SupportsIndex

import torch
from torch import nn

from koila import _shards
from koila._errors import CaptureError, Error
from koila._plans.budget import HOST, OPTIMIZER_COPIES, Budget, Scope, budget_for
from koila._plans.compute import compute
from koila._plans.plan import Plan
from koila._record.cells import cell_of
from koila._record.operands import is_unrun
from koila._spill import checked_device, checked_place, place_weights, state_copies
from koila._trees import named_tensors
from koila._views import View, argument_names, new_view, run, view_of

Optimizer = Literal["none", "sgd", "momentum", "adam"]


class Results(NamedTuple):
    """The caller's choices about the loss and the other outputs."""

    loss: Callable[..., Any] | str | bool
    outputs: tuple[str, ...] | None


class Function(nn.Module):
    """A plain function, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Fitted(View):
    """An instance of the original's class too, which shares all its attributes."""

    __slots__ = ("_koila_results",)
    _koila_results: Results

    @property
    def original(self) -> nn.Module:
        """The module as it was given, which runs in plain PyTorch on the same weights."""
        return self._koila[0]

    def __getattribute__(self, name: str) -> Any:
        if name == "_koila_results":
            return object.__getattribute__(self, name)
        if name in ("original", "budget", "plan", "plans"):  # the module's own come first
            original = self._koila[0]
            if not (hasattr(type(original), name) or name in vars(original) | original._modules):
                return object.__getattribute__(self, name)
            return view_of(getattr(original, name), self._koila[1])
        return super().__getattribute__(name)

    @property
    def budget(self) -> Budget:
        return self._koila[1].budget

    @property
    def plan(self) -> Plan | None:
        """The plan that ran last. There is none before the first call."""
        return next(iter(_plans_of(self._koila[1])), None)

    @property
    def plans(self) -> list[Plan]:
        """The plans that have run, the latest first. A call that has not run yet does so now."""
        return _plans_of(self._koila[1])

    def _koila_run(
        self,
        function: Callable[..., Any],
        named_as: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        original, scope = self._koila
        criterion, outputs = self._koila_results
        named_as = original.function if isinstance(original, Function) else named_as
        if (
            callable(criterion)
            and "target" not in kwargs
            and _ends_in_target(named_as, args, kwargs)
        ):
            args, kwargs = args[:-1], {**kwargs, "target": args[-1]}

        def call(*args: Any, **kwargs: Any) -> Any:
            if callable(criterion) and "target" in kwargs:
                target = kwargs.pop("target")
                return criterion(function(*args, **kwargs), target)
            result = function(*args, **kwargs)
            if outputs is not None or isinstance(criterion, str):
                _choose_outputs(result, self._koila_results, scope.name)
            return result

        return run(self, call, named_as, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _fitted, (self._koila[1], self._koila_results)


def fit(
    model: nn.Module | Callable[..., Any],
    budget: int | str | Budget = "auto",
    *,
    loss: Callable[..., Any] | str | bool = True,
    outputs: Iterable[str] | None = None,
    optimizer: Optimizer | torch.optim.Optimizer | None = None,
    batch_axes: Mapping[str, int | None] | None = None,
    spill: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    shard: bool = False,
) -> Fitted:
    """Returns a module that gives `model`'s results and gradients inside a memory budget.

    It shares `model`'s parameters, buffers and attributes. Its results are deferred, so the loss
    and whatever else is computed from them runs inside the budget too.

    Args:
        model: a module, or a function of tensors.
        budget: bytes, a size such as "512MiB", "80%" of the free memory, "auto", or a Budget.
        loss: a criterion, to make `fitted(x, y)` return `criterion(model(x), y)`; or for `outputs`,
            the name of the output that is the loss. With True, that is a lone scalar or the
            output "loss". With False there is none.
        outputs: the outputs beside a loss that must outlive backward(). By default, all that fit.
        optimizer: whose state to leave room for, itself or by name. By default "adam" with "auto"
            or a percentage, and "none" with a size.
        batch_axes: the batch's axis in each argument where it is not the first, or None.
        spill: a folder, or "host" beside a GPU, for the weights, gradients, optimiser's state and
            activations that do not fit.
        device: the GPU to run on. A model that does not fit there stays on the host.
        shard: whether to divide the weights, gradients and state among torch.distributed's ranks.
    """
    if not callable(model):
        raise TypeError(f"koila.fit takes a module or a function, not a {type(model).__name__}")
    if not callable(loss) and not isinstance(loss, str | bool):
        raise TypeError("loss must be a criterion, the name of an output, True or False")
    if isinstance(outputs, str):
        raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
    copies = optimizer_of(optimizer)
    place = checked_place(spill)
    gpu = checked_device(device, place)
    if isinstance(model, View):
        model = model._koila[0]
    if isinstance(model, torch.jit.ScriptModule):
        raise CaptureError("a TorchScript module cannot be fitted. Save it, and give it to koilac")
    module = model if isinstance(model, nn.Module) else Function(model)
    name = type(module).__name__ if module is model else getattr(model, "__name__", "the function")
    scope = Scope(name, module, budget_for(budget), copies, dict(batch_axes or {}), place)
    if shard:
        scope.device = gpu or next((w.device for w in module.parameters() if w.is_cuda), None)
        scope.spill = place or (HOST if scope.device else tempfile.gettempdir())
        _shards.shard(scope, optimizer)
    elif place or gpu:
        place_weights(scope, gpu)
    return _fitted(scope, Results(loss, None if outputs is None else tuple(outputs)))


def optimizer_of(optimizer: str | torch.optim.Optimizer | None) -> str | int | None:
    """As a Scope takes it."""
    if isinstance(optimizer, torch.optim.Optimizer):
        return state_copies(optimizer)
    check_optimizer(optimizer)
    return optimizer


def check_optimizer(optimizer: str | None) -> None:
    if optimizer not in (None, *OPTIMIZER_COPIES):
        raise Error(f"{optimizer!r} is not an optimiser: use one of {', '.join(OPTIMIZER_COPIES)}")


def _plans_of(scope: Scope) -> list[Plan]:
    unrun, scope.unrun = scope.unrun, []
    if unrun:
        compute(unrun, scope, planned=True)
    return list(scope.plans)


def _fitted(scope: Scope, results: Results) -> Fitted:
    fitted: Fitted = new_view(Fitted, scope.module, scope)
    object.__setattr__(fitted, "_koila_results", results)
    scope.views[id(scope.module)] = fitted
    return fitted


def _ends_in_target(forward: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """True if `forward` does not need the last positional argument."""
    names, required = argument_names(forward)
    by_keyword = sum(name in kwargs for name in names[:required])
    return len(args) > max(required - by_keyword, 0 if kwargs else 1)


def _choose_outputs(result: object, choices: Results, model: str) -> None:
    tensors = named_tensors(result, "output")
    scalars = [
        name for name, each in tensors.items() if each.is_floating_point() and not each.dim()
    ]
    loss = (
        choices.loss if isinstance(choices.loss, str) else "loss" if "loss" in tensors else "output"
    )
    if loss not in scalars or choices.loss is False:
        if isinstance(choices.loss, str) and any(each.requires_grad for each in tensors.values()):
            listed = ", ".join(scalars) or "none"
            raise Error(f"{model} returns no scalar called '{loss}'. Its scalars are: {listed}")
        return
    if choices.outputs is None:
        return
    chosen = {loss}
    for wanted in choices.outputs:
        names = {name for name in tensors if name == wanted or name.startswith(f"{wanted}.")}
        if not names:
            raise Error(f"{model} has no output '{wanted}'. It has {', '.join(tensors)}")
        chosen |= names
    for name, tensor in tensors.items():
        if is_unrun(tensor) and not cell_of(tensor).wanted:
            cell_of(tensor).wanted = name in chosen
            cell_of(tensor).name = "" if name in chosen else name
