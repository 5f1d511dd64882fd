"""Runs a recorded backward pass, once autograd has nothing left but the plain part of its graph."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from koila._graph.values import Value
from koila._plans.compute import Withheld
from koila._plans.exchange import exchange
from koila._record import evaluate, lookahead
from koila._record.cells import cell_of, current_task, living, unrun
from koila._record.deferred import Deferred
from koila._record.operands import is_unrun, scope_among
from koila._record.state import Log, state

_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


def begin(operands: Iterable[Any]) -> None:
    """At the first recorded call of a pass. One that builds a graph for another only records."""
    scope = scope_among(operands)
    if not state.depth and scope is not None and scope.log is not None:
        state.log = scope.log
    task, log = current_task(), state.log
    state.task = task
    if not torch.is_grad_enabled():
        # From a callback, so that it follows those that are queued during the pass.
        _queue_callback(lambda: _queue_callback(lambda: _end(task, log)))


def at_boundary(gradients: Sequence[Any]) -> Any:
    """A hook of each plain node that the recorded part of the graph leads to."""
    if torch.is_grad_enabled():
        return None
    deferred = [each for each in gradients if type(each) is Deferred]
    if not deferred:
        return None
    if state.task != current_task():
        begin(deferred)
    if any(map(is_unrun, deferred)):
        _run(current_task(), unrun(deferred))
    state.paused = current_task()
    if all(type(each) is not Deferred for each in deferred):
        return None
    return tuple(evaluate.elements_of(g) if type(g) is Deferred else g for g in gradients)


def _run(task: int, given: list[Tensor]) -> None:
    given = [*given, *unrun(tensor for _, tensor in exchange.gradients.values())]
    held, saved = living()
    waiting = [tensor for tensor in unrun(saved) if cell_of(tensor).task == task]
    gradients = sorted([*waiting, *given], key=lambda tensor: cell_of(tensor).order)
    bases = {id(tensor._base) for tensor in (*gradients, *held)}.difference(map(id, given))
    evaluate.finish([tensor for tensor in gradients if id(tensor) not in bases], held)


def _end(task: int, log: Log) -> None:
    """Gradients that no plain node has asked for are left: those of `torch.autograd.grad`."""
    state.log = log
    if state.paused != task:
        _run(task, [])
    state.paused = None
    if torch._C._current_autograd_node() is not None:
        return  # it ran inside another pass, as a reentrant checkpoint's does
    if exchange.gradients or exchange.portion is not None:
        exchange.end_backward()
    lookahead.forget_step()
    for tensor in unrun(living()[0]):
        if cell_of(tensor).name:
            _withhold(tensor)
    # The optimiser comes next. What is left was too large to keep, or waits for another pass.
    weights = {leaf for reference in state.log.weights if (leaf := reference()) is not None}
    state.log.weights = []
    for leaf in weights:
        if leaf.storage is not None and leaf.origin.requires_grad and not leaf.may_be_cached():
            evaluate.release(leaf.storage, settles=False)


def _withhold(tensor: Tensor) -> None:
    cell = cell_of(tensor)

    def withheld(like: Value) -> Value:
        value = Withheld(None, (), like.type, scope=like.scope)
        value.name, value.tensor = cell.name, cell.name
        return value

    if cell.storage is not None:
        cell.storage.contents = withheld(cell.storage.contents)
    for alias in [reference() for reference in cell.storage.tensors] if cell.storage else [tensor]:
        if is_unrun(alias):
            cell_of(alias).value = withheld(cell_of(alias).value)
