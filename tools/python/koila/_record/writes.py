"""A write to a plain tensor waits for the step's plan, as BatchNorm's to its statistics must.

It may only wait while Koila would notice every read of that memory.
"""

import torch
from torch import Tensor, nn

from koila._graph.calls import is_dense_tensor
from koila._graph.leaves import Leaf, storage_of
from koila._plans.budget import Scope
from koila._record import evaluate
from koila._record.state import state
from koila._record.watch import route_operators, watch


def secure(scope: Scope | None) -> None:
    """When the user's own code takes over. Runs the writes that cannot wait."""
    with torch._C.DisableTorchFunction():
        exposed = [leaf for leaf in state.log.writes if _has_unknown_alias(leaf)]
        if exposed and scope is not None:  # a write through `.data` does not lead to its buffer
            storages = {leaf.storage for leaf in exposed}
            for tensor in _tensors_of(scope.module):
                if (storage := storage_of(tensor)) is not None and storage in storages:
                    watch(tensor, storage)
        exposed = [leaf for leaf in exposed if _has_unknown_alias(leaf)]
    if exposed:
        evaluate.commit(exposed[0])
    intercept(True)


def intercept(on: bool) -> None:
    """Some of PyTorch, such as `torch.tensor(x)`, reads a tensor and tells only the dispatcher."""
    for leaf in state.log.writes:
        if leaf.storage is not None:
            route_operators(leaf.storage, on)


def _tensors_of(module: nn.Module) -> list[Tensor]:
    attributes = (each for part in module.modules() for each in vars(part).values())
    every = (*module.parameters(), *module.buffers(), *attributes)
    return [
        each for each in every if type(each) in (Tensor, nn.Parameter) and is_dense_tensor(each)
    ]


def _has_unknown_alias(leaf: Leaf) -> bool:
    if leaf.pending is None or leaf.storage is None:
        return False
    if not leaf.origin.untyped_storage().resizable():  # NumPy, or another process, has it too
        return True
    # If none is watched, only deferred tensors lie on it.
    return bool(leaf.storage.watched) and leaf.storage.has_others_than([leaf.origin, leaf.tensor])
