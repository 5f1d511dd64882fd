"""A view of a module is the same object in all but one thing: its methods run inside a budget.

It shares the module's dictionary, and its submodules are views too. The module itself stays plain.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from types import MethodType
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from koila._plans.budget import Scope
from koila._record.scopes import Call, ProductMode
from koila._record.state import state
from koila._shards import whole_weights
from koila._spill import place_weights
from koila._trees import named_tensors

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
MODULE_METHODS = frozenset(dir(nn.Module)) - {"forward"}
# These hand out no submodule, and are faster without a view of each.
BULK_METHODS = frozenset(
    """parameters named_parameters buffers named_buffers state_dict load_state_dict train eval
    zero_grad requires_grad_ _apply""".split()  # noqa: SIM905
)
# These do their own work around the module that they hold, which must not be recorded.
WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)

_get = object.__getattribute__


class View(nn.Module):
    __slots__ = ("_koila",)
    _koila: tuple[nn.Module, Scope]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Code such as a slice of nn.Sequential calls the class for another, plain module."""
        return cls.__bases__[1](*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name == "_koila" or name == "__dict__":
            return _get(self, name)
        original, scope = _get(self, "_koila")
        if name == "__class__":
            return type(original)
        if name == "_modules":
            return Submodules(original, scope)
        if name in BULK_METHODS:
            return MethodType(_on_original(name), self)
        return _seen_from(self, name, _get(self, name))

    def __getattr__(self, name: str) -> Any:
        return _seen_from(self, name, super().__getattr__(name))

    def __setattr__(self, name: str, value: Any) -> None:
        original, scope = self._koila
        if name == "_modules":
            value = {key: _plain(each, scope) for key, each in value.items()}
        setattr(original, name, _plain(value, scope))
        if name == "__class__":  # as torch.nn.utils.parametrize does
            object.__setattr__(self, name, view_class(type(self).__bases__[0], value))

    def __delattr__(self, name: str) -> None:
        delattr(self._koila[0], name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Not as a decorator: torch.compile of torch 2.10 would unwrap that, and lose `self`.
        return _uncompiled(View._koila_call, self, args, kwargs)

    def _koila_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        original = self._koila[0]
        if isinstance(original, WRAPPERS):
            return super().__call__(*args, **kwargs)
        return self._koila_run(original, original.forward, args, kwargs)

    def _koila_run(
        self,
        function: Callable[..., Any],
        named_as: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return run(self, function, named_as, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return self._koila[0] is (other._koila[0] if isinstance(other, View) else other)

    def __hash__(self) -> int:
        return hash(self._koila[0])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return view_of, self._koila


class Submodules(MutableMapping[str, Any]):
    def __init__(self, module: nn.Module, scope: Scope) -> None:
        self._modules, self._scope = module._modules, scope

    def __getitem__(self, name: str) -> Any:
        return view_of(self._modules[name], self._scope)

    def __setitem__(self, name: str, module: Any) -> None:
        self._modules[name] = _plain(module, self._scope)

    def __delitem__(self, name: str) -> None:
        del self._modules[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def copy(self) -> dict[str, Any]:
        return dict(self)


def view_of(module: Any, scope: Scope) -> Any:
    if not isinstance(module, nn.Module) or isinstance(module, View | torch.jit.ScriptModule):
        return module
    view = scope.views.get(id(module))
    if view is None:
        view = scope.views[id(module)] = new_view(View, module, scope)
    return view


def new_view(base: Any, module: Any, scope: Scope) -> Any:
    view: Any = object.__new__(view_class(base, module.__class__))
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_koila", (module, scope))
    return view


@functools.cache
def view_class(base: type, original: type) -> type:
    """It keeps the original's names, which other libraries look at."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    return type(original.__name__, (base, original), {"__slots__": (), **names})


def argument_names(function: Any) -> tuple[list[str], int]:
    """Those that may be positional, and how many of them must be given."""
    return (
        _argument_names(function.__func__, 1)
        if type(function) is MethodType
        else _argument_names(function, 0)
    )


@functools.lru_cache(maxsize=256)
def _argument_names(function: Any, bound: int) -> tuple[list[str], int]:
    try:
        parameters = list(inspect.signature(function).parameters.values())[bound:]
    except (TypeError, ValueError):  # most of torch's own functions have no signature
        return [], 0
    positional = [each for each in parameters if each.kind in POSITIONAL]
    return [each.name for each in positional], sum(
        each.default is each.empty for each in positional
    )


def run(
    view: View,
    function: Callable[..., Any],
    named_as: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `function` inside the budget. Its arguments have the names of those of `named_as`."""
    original, scope = view._koila
    tensors: dict[str, Tensor] = {}
    if not state.depth:
        names = argument_names(named_as)[0]
        names = [*names, *(f"args.{i}" for i in range(len(names), len(args)))]
        tensors = named_tensors(dict(zip(names, args, strict=False)) | kwargs, "")
        # A trainer may have replaced the weights, or moved them to a GPU, since the last call.
        if scope.spill and not scope.dry_device and not scope.shares:
            place_weights(scope)
    with Call(scope, tensors), whole_weights(scope):
        # The copies are recorded, so the plan makes them inside the budget, if at all.
        weight = next(original.parameters(), None) if tensors else None
        if weight is not None and weight.is_cuda and all(t.is_cpu for t in tensors.values()):
            args, kwargs = _moved((args, kwargs), weight.device)
        if scope.device is None:
            result = function(*args, **kwargs)
        else:
            gpu = next((each.device for each in tensors.values() if each.is_cuda), None)
            result = _on_host(function, args, kwargs, gpu)
    return view if result is original else result


def _moved(tree: Any, device: torch.device | str) -> Any:
    return pytree.tree_map_only(
        (Tensor, PackedSequence),
        lambda each: each.to(device),
        tree,
        is_leaf=lambda each: isinstance(each, PackedSequence),
    )


def _on_host(function: Callable[..., Any], args: Any, kwargs: Any, gpu: torch.device | None) -> Any:
    """A module that stays on the host is recorded there, whichever device runs the plan."""
    args, kwargs = _moved((args, kwargs), "cpu")
    with contextlib.ExitStack() as stack:
        if torch.is_autocast_enabled("cuda"):
            stack.enter_context(torch.autocast("cpu", torch.get_autocast_dtype("cuda")))
        result = function(*args, **kwargs)
    return _moved(result, gpu) if gpu else result


def _seen_from(view: View, name: str, value: Any) -> Any:
    original, scope = _get(view, "_koila")
    if isinstance(value, nn.Module):
        return view if value is original else view_of(value, scope)
    if name in MODULE_METHODS or name.startswith("_koila") or isinstance(original, WRAPPERS):
        return value
    if type(value) is MethodType and (value.__self__ is view or value.__self__ is original):
        return MethodType(_method(value.__func__, name == "forward"), view)
    if name == "forward":  # another library has put its own on the instance
        return functools.wraps(value)(lambda *a, **k: view._koila_run(value, value, a, k))
    return value


@functools.lru_cache(maxsize=1024)
def _method(function: Callable[..., Any], is_forward: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, View):
            return function(self, *args, **kwargs)
        if not (is_forward or named_tensors((args, kwargs), "")):
            return _uncompiled(_run_without_tensors, self, function, args, kwargs)
        bound = MethodType(function, self._koila[0])
        if is_forward:
            return _uncompiled(self._koila_run, bound, bound, args, kwargs)
        return _uncompiled(run, self, bound, bound, args, kwargs)

    return method


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncompiled(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _run_without_tensors(view: View, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with ProductMode(view._koila[1]):
        return function(view, *args, **kwargs)


@functools.cache
def _on_original(name: str) -> Callable[..., Any]:
    def method(view: View, /, *args: Any, **kwargs: Any) -> Any:
        original, scope = view._koila
        if name == "_apply" and scope.device is not None:
            args = functools.partial(_but_for_gpu, args[0]), *args[1:]
        result = getattr(original, name)(*args, **kwargs)
        return view if result is original else result

    return method


def _but_for_gpu(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """A trainer moves its model to the GPU, where this one does not fit."""
    trial = convert(torch.empty((0,) * max(tensor.dim(), 1), dtype=tensor.dtype, device="cpu"))
    return tensor.to(trial.dtype) if trial.is_cuda else convert(tensor)


def _plain(value: Any, scope: Scope) -> Any:
    return value._koila[0] if isinstance(value, View) and value._koila[1] is scope else value
