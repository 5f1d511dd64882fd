"""Moves the weights that do not fit out of the budget, and keeps their optimiser's state there.

They stay ordinary tensors on the host, in pinned memory or on nameless files, so the user's own
clipping and optimiser update them.
"""

import functools
import os
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as hooks

from koila import _core
from koila._errors import Error
from koila._graph.calls import is_dense_tensor
from koila._graph.keys import plain_pytorch
from koila._graph.types import type_of
from koila._plans.budget import HOST, LEAST_SPILLED_BYTES, Scope
from koila._record.operands import is_foreign
from koila._record.scopes import pause_for_optimizers

# Weights, gradients and state stay in the budget if they take at most this share of it.
RESIDENT_SHARE = 1 / 2

_spilling: weakref.WeakSet[Scope] = weakref.WeakSet()


def checked_place(spill: str | os.PathLike[str] | None) -> str:
    place = os.fspath(spill or "")
    if not place or spill == HOST:
        return place
    if not Path(place).is_dir():
        raise Error(f'spill must be "host" or a folder, and there is no folder {place!r}')
    return str(Path(place).resolve())


def checked_device(device: str | torch.device | None, spill: str) -> torch.device | None:
    """The GPU that is to run the model, if one is named."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cpu" and spill != HOST:
        return None
    if device.type != "cuda" or not torch.cuda.is_available():
        raise Error(
            'spill="host" is for a GPU. On the CPU, name a folder'
            if spill == HOST and device.type == "cpu"
            else f"this machine has no device {device} that Koila can use"
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def state_copies(optimizer: torch.optim.Optimizer) -> int:
    """How many tensors like a weight it keeps, or by its options is likely to."""
    kept = [
        sum(isinstance(each, Tensor) and each.shape == weight.shape for each in state.values())
        for weight, state in optimizer.state.items()
        if state and weight.dim()
    ]
    return max(kept or [_likely_copies(group) for group in optimizer.param_groups])


def _likely_copies(group: dict[str, Any]) -> int:
    if "betas" in group:
        return 2 + bool(group.get("amsgrad"))
    if "momentum" in group:
        return bool(group["momentum"]) + ("alpha" in group) + bool(group.get("centered"))
    return 2


def outgoing(scope: Scope, limit: int, is_gpu: bool) -> list[Tensor]:
    """The weights to spill. Without `scope.spill`, they are those that cannot fit otherwise."""
    weights: list[Tensor] = list(scope.module.parameters())
    trained = [each for each in weights if each.requires_grad]
    frozen = [each for each in weights if not each.requires_grad]
    limit = int(limit * RESIDENT_SHARE) if scope.spill else limit
    training = sum(each.nbytes for each in trained) * (2 + scope.optimizer_copies(True))
    if scope.spills_gradients or scope.device is not None or training > limit:
        return weights
    if training + sum(map(_stored_bytes, frozen)) > limit:
        return weights if is_gpu else frozen  # a module has one device
    return []


def place_weights(scope: Scope, gpu: torch.device | None = None) -> None:
    with plain_pytorch():
        weights = list(scope.module.parameters())
        gpu = gpu or scope.device or next((w.device for w in weights if w.is_cuda), None)
        if gpu is None and scope.spill == HOST:
            gpu = checked_device("cuda" if torch.cuda.is_available() else "cpu", HOST)
        if not weights or (gpu is None and not scope.spill):
            return
        limit = scope.budget._memory(gpu or torch.device("cpu")).bytes()
        leaving = outgoing(scope, limit, gpu is not None)
    if gpu is not None and not leaving and not any(each.is_cuda for each in weights):
        scope.module.to(gpu)
    if gpu is not None and leaving and scope.device is None:
        scope.module.cpu()
        scope.device, scope.spill = gpu, scope.spill or HOST
        leaving = list(scope.module.parameters())
    if leaving:
        _spill(scope, leaving)


def _stored_bytes(weight: Tensor) -> int:
    return sum(each.nbytes for each in _inner_tensors(weight) or [weight])


def _inner_tensors(weight: Any) -> list[Tensor]:
    names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
    return [getattr(weight, name) for name in names]


def _movable(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [t for t in tensors if is_dense_tensor(t) and not is_foreign(type(t)) and t.numel()]


def _spill(scope: Scope, weights: Iterable[Tensor]) -> None:
    """If it throws, as on a full disk, each weight still has its elements."""
    is_out = Tensor.is_pinned if scope.spill == HOST else _core.is_mapped
    with plain_pytorch():
        tensors = _movable(t for weight in weights for t in _inner_tensors(weight) or [weight])
        wanted = {id(t) for t in tensors if t.nbytes >= LEAST_SPILLED_BYTES and not is_out(t)}
        scope.spills_gradients = any(t.requires_grad for t in tensors)
        module = scope.module
        others = _movable((*module.parameters(), *module.buffers())) if wanted else []
        groups = _overlapping({id(t): t for t in (*tensors, *others)}.values()) if wanted else []
    for group in groups:
        if any(id(each) in wanted for each in group):
            _move(group, scope.spill)
    if scope.spill != HOST:
        _spilling.add(scope)
    _watch_optimizers()


def _end_of(tensor: Tensor) -> int:
    return tensor.data_ptr() + type_of(tensor).extent * tensor.itemsize


def _overlapping(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Tensors that share elements must go on doing so."""
    groups: list[list[Tensor]] = []
    end = 0
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        if tensor.data_ptr() >= end:
            groups.append([])
        groups[-1].append(tensor)
        end = max(end, _end_of(tensor))
    return groups


def _move(group: Sequence[Tensor], place: str) -> None:
    """The old memory is only read, since it may be a mapping of the user's own file."""
    with plain_pytorch():
        start = group[0].data_ptr() // 8 * 8
        size = max(map(_end_of, group)) - start
        memory = (
            torch.empty(size, dtype=torch.uint8, pin_memory=True)
            if place == HOST
            else _core.file_tensor(place, size)
        ).untyped_storage()
        copies = []
        for each in group:
            offset = (each.data_ptr() - start) // each.itemsize
            copy = torch.empty(0, dtype=each.dtype).set_(memory, offset, each.shape, each.stride())
            extent = (type_of(each).extent,)
            copy.as_strided(extent, (1,)).copy_(each.as_strided(extent, (1,)))
            copies.append(copy)
        _core.evict(copies[0])
    for each, copy in zip(group, copies, strict=True):
        each.data = copy


class Guarded(dict[str, Any]):
    """A step's keyword arguments. They end with its frame, also where it raises."""

    files: _core.FileAllocations


_steps: weakref.WeakKeyDictionary[Any, weakref.ref[Guarded]] = weakref.WeakKeyDictionary()


@functools.cache
def _watch_optimizers() -> None:
    pause_for_optimizers()  # first, since its hook replaces the keyword arguments
    hooks.register_optimizer_step_pre_hook(_before_step)
    hooks.register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    _after_step(optimizer)  # of a step that raised, whose traceback a notebook keeps
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    with plain_pytorch():
        _follow_to_host(optimizer, weights)
        mapped = {id(each): each for each in _movable(weights) if _core.is_mapped(each)}
        owners = (s for s in _spilling if any(id(w) in mapped for w in s.module.parameters()))
        scope = next(owners, None) if mapped else None
        if scope is None:
            return None
        states = [optimizer.state.get(each, {}) for each in mapped.values()]
        for state in states:  # as load_state_dict leaves it
            for name, each in state.items():
                if _is_large(each) and not _core.is_mapped(each):
                    state[name] = each.detach()
                    _move([state[name]], scope.spill)
        new = [each for each, state in zip(mapped.values(), states, strict=True) if not state]
        sizes = [each.nbytes for each in new if each.requires_grad]
    guarded = Guarded(kwargs)
    copies = state_copies(optimizer) if sizes else 0
    guarded.files = _core.FileAllocations(scope.spill, sizes * copies)
    _steps[optimizer] = weakref.ref(guarded)
    return args, guarded


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    reference = _steps.pop(optimizer, None)
    if reference is not None and (guarded := reference()) is not None:
        del guarded.files


def _is_large(value: Any) -> bool:
    return type(value) is Tensor and bool(_movable([value])) and value.nbytes >= LEAST_SPILLED_BYTES


def _follow_to_host(optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> None:
    """The state that it made before its weights left the GPU."""
    for weight in weights:
        state = optimizer.state.get(weight, {}) if weight.is_cpu else {}
        for name, each in state.items():
            if isinstance(each, Tensor) and each.is_cuda:
                state[name] = each.cpu()
