"""Watches each call of a torch function during a capture."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from koila._autocast import autocast_devices
from koila._errors import CaptureError
from koila._places import current_place, marking_nodes
from koila._trees import tensors_in

DATA: Any = vars(torch._C.TensorBase)["data"]
WRITING_METHODS = {
    "__setitem__",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")),
}


class Onlooker(TorchFunctionMode):
    """Notes each node's line and the real tensors that train. Stops writes that would be lost."""

    def __init__(self, refuse_draws: Callable[[], None]) -> None:
        self._refuse_draws = refuse_draws
        self.trainable: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") != "__get__":
            self._refuse_draws()  # here, the line of the draw is near
        if func in (Tensor.register_hook, Tensor.retain_grad):
            _refuse(
                f"calls {func.__name__} to see a gradient on its way",
                "Remove that line, or fit only the submodules around it",
            )
        elif func == DATA.__get__:  # which torch.export cannot follow
            func = Tensor.detach
        elif func == DATA.__set__:
            _refuse("assigns to .data", "Use copy_() on a buffer, or do it outside forward")
        for tensor in tensors_in(_written(func, args, kwargs)):
            if _is_real(tensor):
                _refuse("changes a tensor that is not a buffer", "Use register_buffer for it")
            if tensor.requires_grad and not torch.is_grad_enabled():
                _refuse(
                    "changes a tensor that requires a gradient, under no_grad",
                    "Do it outside forward, or spell it as x + (f(x) - x).detach()",
                )
        for tensor in tensors_in([args, kwargs]):
            if _is_real(tensor) and tensor.requires_grad:
                self.trainable[id(tensor)] = tensor
        with marking_nodes(autocast=autocast_devices()):
            return func(*args, **kwargs)


def _is_real(tensor: Tensor) -> bool:
    """Arguments, parameters, buffers and all that is made from them are fake during a capture."""
    return type(tensor) in (Tensor, nn.Parameter)


def _written(func: object, args: Sequence[object], kwargs: dict[str, Any]) -> object:
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in WRITING_METHODS or kwargs.get("inplace"):
        return args[:1]
    return kwargs.get("out")


def _refuse(deed: str, way_out: str) -> NoReturn:
    raise CaptureError(f"forward {deed}, which a plan cannot do\n{current_place()}\n{way_out}")
