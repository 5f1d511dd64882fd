"""What is fitted, and one call of it."""

import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from koila._autocast import DEVICES, autocast_devices
from koila._errors import CaptureError
from koila._trees import Tree, split

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Function(nn.Module):
    """A plain function, as a module."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Call:
    """Calls that have one `kind` differ only in their tensors' sizes and elements."""

    given: dict[str, Any]  # the caller's own objects, by the arguments' names
    tensors: dict[str, Tensor]
    arguments: Tree
    positional: int
    grad: bool
    kind: Hashable
    shapes: dict[str, tuple[int, ...]]


@dataclass
class Model:
    """A module, and the caller's choices about its loss and its outputs."""

    module: nn.Module
    loss: Callable[..., Any] | str | bool = True
    outputs: tuple[str, ...] | None = None
    batch_axes: Mapping[str, int | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        module = self.module
        function = module.function if isinstance(module, Function) else module.forward
        self.name: str = type(module).__name__
        if isinstance(module, Function):
            self.name = getattr(function, "__name__", "the function")
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # most of torch's own functions have no signature
            parameters = inspect.Signature().parameters.values()
        self._names = [each.name for each in parameters if each.kind in POSITIONAL]
        self._required = sum(e.kind in POSITIONAL and e.default is e.empty for e in parameters)

    def _has_positional_target(self, count: int, keywords: Mapping[str, object]) -> bool:
        by_keyword = sum(name in keywords for name in self._names[: self._required])
        return (
            callable(self.loss)
            and "target" not in keywords
            and count > max(self._required - by_keyword, 0 if keywords else 1)
        )

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if self._has_positional_target(len(args), kwargs):
            args, kwargs = args[:-1], {**kwargs, "target": args[-1]}
        names = [*self._names, *(f"args.{i}" for i in range(len(self._names), len(args)))]
        named = dict(zip(names, args, strict=False))
        if repeated := named.keys() & kwargs.keys():
            raise TypeError(f"{self.name} got several values for the argument '{min(repeated)}'")
        tensors: dict[str, Tensor] = {}
        arguments = split(named | kwargs, "", tensors, _hashable_argument)
        for name, tensor in tensors.items():
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                raise CaptureError(f"the argument '{name}' is not a dense tensor with data")
        grad = torch.is_grad_enabled()
        types = tuple(
            (each.dtype, each.device, each.dim(), grad and each.requires_grad)
            for each in tensors.values()
        )
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        autocast = autocast_devices(), *map(torch.get_autocast_dtype, DEVICES)
        kind = (arguments, len(args), grad, autocast, types)
        return Call(named | kwargs, tensors, arguments, len(args), grad, kind, shapes)

    def applies_criterion(self, call: Call) -> bool:
        return callable(self.loss) and "target" in list(call.given)[call.positional :]

    def run(self, call: Call, arguments: Mapping[str, Any]) -> Any:
        """The module's own code. Its outermost hooks are left to the fitted module's __call__."""
        named = list(arguments.items())
        args = [value for _, value in named[: call.positional]]
        kwargs = dict(named[call.positional :])
        forward = type(self.module).forward
        if not callable(self.loss) or not self.applies_criterion(call):
            return forward(self.module, *args, **kwargs)
        target = kwargs.pop("target")
        return self.loss(forward(self.module, *args, **kwargs), target)


def _hashable_argument(name: str, value: object) -> Hashable:
    if (callable(value) or isinstance(value, numbers.Number)) and isinstance(value, Hashable):
        return value
    raise CaptureError(
        f"the argument '{name}' is a {type(value).__name__}, which a plan cannot take. Pass "
        "tensors, numbers and text, or lists, dictionaries and dataclasses of them"
    )
