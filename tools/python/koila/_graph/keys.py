"""The dispatcher's state for Koila's own calls of PyTorch, whatever the user's code has set."""

import functools
import operator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet


def _keys(*names: str) -> DispatchKeySet:
    return functools.reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, n)) for n in names))


_AUTOGRAD = _keys("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
_AUTOCAST = _keys("AutocastCPU", "AutocastCUDA")
_PYTHON = _keys("Python", "PythonTLSSnapshot")
_USUAL = _keys("BackendSelect", "ADInplaceOrView")
_EXCLUDED = {
    (False, False): _AUTOCAST | _AUTOGRAD | _PYTHON,
    (True, False): _AUTOCAST | _AUTOGRAD,
    (False, True): _AUTOCAST | _PYTHON,
}


class plain_pytorch:
    """Kernels run as they are, and make ordinary tensors. It is a class for speed."""

    __slots__ = ("_guards",)

    def __init__(self, python: bool = False, autograd: bool = False) -> None:
        self._guards: tuple[Any, ...] = (
            torch._C._InferenceMode(False),  # which also turns gradients on
            torch._C._ForceDispatchKeyGuard(_USUAL, _EXCLUDED[python, autograd]),
            torch._C.DisableTorchFunction(),
        )

    def __enter__(self) -> None:
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
