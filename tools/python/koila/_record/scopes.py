"""While a fitted module runs, or a backward pass, calls on plain tensors are recorded too."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from koila._graph.calls import is_product
from koila._graph.keys import plain_pytorch
from koila._graph.recording import Recording
from koila._graph.values import Value, next_order
from koila._plans.budget import Scope
from koila._plans.exchange import exchange
from koila._record import evaluate, lookahead, writes
from koila._record.cells import cell_of, current_task, is_training, living, unrun
from koila._record.operands import declare_argument, guard
from koila._record.recorder import dispatch
from koila._record.state import state


class RecordingMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Call turns it off once, where this would for each operator

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(op, types, args, kwargs or {}, True)


class Uncompiled:
    """Compiled modules run as they were written. That setting is shared by all threads."""

    def __init__(self) -> None:
        self._lock, self._users, self._stack = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_uncompiled = Uncompiled()


class ProductMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """For a method that is given no tensor. It may be loading or resizing weights, which must stay
    plain, so recording begins only where it applies a weight to something else."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scope = scope

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            name = op._schema.name
            if not (types or state.depth) and (is_product(name) or name == "aten::embedding"):
                tensors = [each for each in args if isinstance(each, Tensor)]
                weights = [
                    isinstance(t if t._base is None else t._base, Parameter) for t in tensors
                ]
                if any(weights) and not all(weights) and current_task() == -1:
                    with Call(None), _pop_mode_temporarily():
                        state.scope = self._scope
                        return dispatch(op, types, args, kwargs or {}, True)
            return op(*args, **kwargs or {})


class Call:
    """Of a fitted module's method. Only the outermost one has any effect."""

    def __init__(self, scope: Scope | None, arguments: Mapping[str, Tensor] | None = None) -> None:
        self._scope, self._arguments = scope, arguments or {}
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        self._outermost, self._paused = state.depth == 0, state.paused
        if self._outermost:
            if self._scope is not None:
                self._start, self._runs = begin_step(self._scope), exchange.runs
                self._leaves = declare_arguments(self._scope, self._arguments)
            writes.intercept(False)
            pause_for_optimizers()
            self._stack.enter_context(_uncompiled)
            self._stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._stack.enter_context(RecordingMode())  # type: ignore[no-untyped-call]
            state.scope = self._scope
        state.depth += 1
        state.paused = None

    def __exit__(self, kind: object, *_: object) -> None:
        state.depth -= 1
        state.paused = self._paused
        if not self._outermost:
            return
        state.scope = None
        self._stack.close()
        self._leaves = []
        try:
            if kind is None and self._scope is not None:
                self._end(self._scope)
        finally:
            _guard_leaves()
        writes.secure(self._scope)

    def _end(self, scope: Scope) -> None:
        """Unless a backward pass may follow, results that are not large are computed now."""
        results = [tensor for tensor in unrun(living()[0]) if cell_of(tensor).order > self._start]
        if results:
            scope.unrun = [cell_of(tensor).read() for tensor in results]
        if current_task() == -1 and not any(map(is_training, results)):
            del results
            together = bool(scope.shares) and (
                exchange.runs > self._runs or exchange.joins(Recording(scope.unrun))
            )
            evaluate.settle(False, evaluate.MIDWAY, self._start, together)


def backward_pass() -> Call:
    return Call(None)


def begin_step(scope: Scope) -> int:
    """Returns the order that its values start from."""
    if not torch._C._autograd._get_sequence_nr():
        # Autograd runs the nodes numbered 0 last, and those must be the plain ones alone.
        with plain_pytorch(autograd=True):
            torch.zeros((), requires_grad=True).view(())
    start, earlier = next_order(), state.last_start
    if current_task() == -1:
        scope.log = state.log = state.own_log
    state.last_start, state.last_scope, scope.unrun = start, weakref.ref(scope), []
    held, saved = map(unrun, living())
    waiting = [t for t in held if t.requires_grad] + [t for t in saved if is_training(t)]
    orders = [order for tensor in waiting if (order := cell_of(tensor).order) < earlier]

    def is_abandoned(nodes: list[Value]) -> bool:
        """They begin before the last call, in work that no backward pass can reach any more."""
        return bool(nodes) and max(orders, default=-1) < nodes[0].order < earlier

    # A loop that never calls backward() must not pile up.
    if (
        state.log.lookahead
        and state.log.lookahead.reads
        and is_abandoned(state.log.lookahead.reads[0].nodes)
    ):
        lookahead.forget_step()
    detached = [t for t in held if not t.requires_grad and cell_of(t).wanted is None]
    roots = [cell_of(tensor).value for tensor in detached]
    roots += [leaf.pending for leaf in state.log.writes if leaf.pending is not None]
    if roots and is_abandoned(Recording(roots).nodes):
        evaluate.settle_detached(detached)
    state.log.earlier_writes = {leaf: leaf.pending for leaf in state.log.writes}
    return start


def declare_arguments(scope: Scope, arguments: Mapping[str, Tensor]) -> list[Any]:
    leaves = []
    for name, tensor in arguments.items():
        leaf = declare_argument(tensor, name, scope.batch_axes.get(name, 0))
        if leaf is not None:
            scope.arguments[name] = leaf
            leaves.append(leaf)
    return leaves


def _guard_leaves() -> None:
    log = state.log
    leaves, log.unwatched = {reference() for reference in log.unwatched}, []
    log.weights = list({id(each): each for each in log.weights if each() is not None}.values())
    with torch._C.DisableTorchFunction():
        for leaf in filter(None, leaves):
            guard(leaf)


@functools.cache
def pause_for_optimizers() -> None:
    """A method that takes an optimiser's step, as Lightning's may, does so in plain PyTorch."""

    def resumed(closure: Callable[[], Any]) -> Any:
        with Call(None):
            return closure()

    def before(_: object, args: Any, kwargs: Any) -> Any:
        if not state.depth:
            return None
        state.paused = -1
        args = tuple(functools.partial(resumed, each) if callable(each) else each for each in args)
        closure = kwargs.get("closure")
        return args, kwargs | ({"closure": functools.partial(resumed, closure)} if closure else {})

    def after(*_: object) -> None:
        state.paused = None

    optimizer.register_optimizer_step_pre_hook(before)
    optimizer.register_optimizer_step_post_hook(after)
