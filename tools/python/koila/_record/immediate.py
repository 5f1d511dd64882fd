"""Calls that cannot wait: their results' sizes depend on the data, or they have other effects."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from koila import _core
from koila._errors import place_text
from koila._graph.calls import is_dense_tensor
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import storage_of
from koila._graph.types import type_of
from koila._graph.values import users_place
from koila._plans.cache import Account
from koila._plans.compute import run_counted
from koila._record import evaluate
from koila._record.cells import Real, cell_of
from koila._record.deferred import Deferred, stand_in
from koila._record.operands import is_unrun, plain_of, scope_among, value_of
from koila._record.state import state
from koila._record.watch import watch

Arguments = Sequence[Any]
Keywords = Mapping[str, Any]


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) is list or type(value) is tuple:
            yield from tensors_in(value)


def written_by(op: OpOverload, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    schema = op._schema
    if schema.name.startswith("c10d::"):  # its schemas do not say
        return list(tensors_in((*args, *kwargs.values())))
    named = {**dict(zip((each.name for each in schema.arguments), args, strict=False)), **kwargs}
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in schema.name and "backward" not in schema.name:
        names += ["running_mean", "running_var"]
    return list(tensors_in(named.get(name) for name in names))


def run_now(op: OpOverload, args: Arguments, kwargs: Keywords, joins: bool = True) -> Any:
    """If it `joins` a step, the budget counts it, and work on its floating results is recorded."""
    with torch._C.DisableTorchFunction():
        tensors = list(tensors_in((*args, *kwargs.values())))
        written = written_by(op, args, kwargs)
        scope = scope_among(tensors) if joins else None
        for tensor in written:
            evaluate.memory_of(tensor, written=True)
        if op.is_view and is_unrun(args[0]):
            evaluate.memory_of(args[0], written=True)
        unrun = [tensor for tensor in tensors if is_unrun(tensor)]
        peeked = (
            dict(zip(map(id, unrun), evaluate.peek([*map(value_of, unrun)]), strict=True))
            if unrun
            else {}
        )
        plain = {
            id(t): peeked[id(t)] if id(t) in peeked else evaluate.elements_of(t) for t in tensors
        }

        def work() -> list[Any]:
            given = pytree.tree_map_only(Tensor, lambda t: plain[id(t)], (args, kwargs))
            return [op(*given[0], **given[1])]

        if (
            scope is None
            or written
            or op.is_view
            or not tensors
            or not all(map(is_dense_tensor, tensors))
        ):
            with plain_pytorch():
                (results,) = work()
        else:
            (results,) = _counted(op, work, scope, list(plain.values()))

        given = {id(plain[id(tensor)]): tensor for tensor in written}
        for tensor in written:
            if type(tensor) is Deferred and type_of(tensor) != type_of(plain[id(tensor)]):
                _core.attach(tensor, plain[id(tensor)], False)  # it has been resized

        def returned(result: Tensor) -> Tensor:
            if id(result) in given:
                return given[id(result)]
            if id(result) in map(id, peeked.values()):
                with plain_pytorch():
                    result = result.clone()
            if scope and is_dense_tensor(result) and result.is_floating_point():
                return stand_in(Real(result, scope, True, whole=result))
            return result

        return pytree.tree_map_only(Tensor, returned, results)


def plain_view(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """Of a tensor that has its memory. It reads no element, so pending writes stay so."""
    source = args[0]
    real = cell_of(source).real if type(source) is Deferred else None
    with torch._C.DisableTorchFunction():
        if len(args) > 1 and any(type(each) is Deferred for each in args[1:]):
            args = [
                source,
                *(evaluate.elements_of(e) if type(e) is Deferred else e for e in args[1:]),
            ]
        views = op(plain_of(source), *args[1:], **kwargs)
        if real is not None and (real.joins or source.requires_grad):
            with torch._C._InferenceMode(source.is_inference()):
                return pytree.tree_map_only(
                    Tensor, lambda v: stand_in(real._replace(tensor=v)), views
                )
        if state.log.writes and is_dense_tensor(source):
            storage = storage_of(plain_of(source))
            for view in tensors_in([views]) if storage and storage.written() else ():
                watch(view, storage)  # type: ignore[arg-type]
    return views


def _counted(op: OpOverload, work: Any, scope: Any, tensors: list[Tensor]) -> Any:
    device = max((tensor.device for tensor in tensors), key=lambda each: each.type != "cpu")
    with scope.budget._lock:
        account = Account([scope], [], device)
        with plain_pytorch():
            account.held_bytes = scope.budget._held(device, {each.data_ptr() for each in tensors})
        inputs = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        name = f"{op._schema.name}{place_text(users_place())}"
        return run_counted(work, name, account, inputs, 0)
