"""Compares one training step through koila.fit with the same step in plain PyTorch."""

import copy
import random
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import koila
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

Verdict = Literal[
    "passed", "wrong", "refused", "crashed", "timed out", "random", "ill-conditioned",
    "does not train",
]  # fmt: skip
# A model, and its arguments: by position, or by name in a dictionary.
Candidate = Callable[[], tuple[nn.Module, tuple[Any, ...] | dict[str, Any]]]
Results = dict[str, Tensor]

TOLERANCE = 2e-4
MAX_ACTIVATION = 12_000_000  # elements
NUDGE = 8  # roundings


def at_most(weights: int) -> RemovableHandle:
    """A context that stops a model from being built once it has more weights than this."""
    sizes = []

    def count(module: nn.Module, name: str, weight: Tensor) -> None:
        sizes.append(weight.numel())
        if sum(sizes) > weights:
            raise ValueError(f"it is not tiny, at {type(module).__name__} {list(weight.shape)}")

    return nn.modules.module.register_module_parameter_registration_hook(count)


def without_repeats(model: nn.Module) -> nn.Module:
    """Drops each block, from the third of a stack on, that is like the one before it."""
    for stack in list(model.modules()):
        if isinstance(stack, nn.Sequential | nn.ModuleList):
            blocks = [[p.shape for p in block.parameters()] for block in stack]
            for index in reversed(range(2, len(blocks))):
                if len(blocks[index]) > 2 and blocks[index] == blocks[index - 1]:
                    del stack[index]
    return model


def judge(candidates: Iterable[Candidate], budget: str, report: Callable[..., None]) -> None:
    """Of the first candidate that trains. Each report holds if the process ends before the next."""
    report(verdict="does not train", detail="")
    failures = []
    for candidate in candidates:
        try:
            _seed(0)
            model, inputs = candidate()
            _prepare(model)
            with nn.modules.module.register_module_forward_hook(_check_size):
                wanted = _reference(model, inputs)
            break
        except Exception as error:
            failures.append(_first_line(error))
            report(detail=failures[0], failures=list(dict.fromkeys(failures)))
    else:
        return
    given = list(inputs) if isinstance(inputs, dict) else []
    report(verdict="refused", model=type(model).__name__, inputs=given)
    try:
        verdict, detail = _compare(model, inputs, wanted, budget)
        report(verdict=verdict, detail=detail)
        if verdict in ("ill-conditioned", "random"):  # Koila may have drawn the same numbers
            model, inputs = model.double(), pytree.tree_map_only(Tensor, _doubled, inputs)
            try:
                wanted = _reference(model, inputs)
            except Exception:  # it has float32 written into it
                return
            verdict, detail = _compare(model, inputs, wanted, budget)
            report(verdict=verdict, detail=f"in float64, {detail}")
    except Exception as error:
        report(verdict="refused", detail=_first_line(error), traceback=traceback.format_exc())


def _reference(model: nn.Module, inputs: Any) -> Results:
    results = _step(copy.deepcopy(model), inputs)
    if not all(v.isfinite().all() for k, v in results.items() if not k.startswith("buffer ")):
        raise ValueError("the loss or a gradient is not finite")
    return results


def _compare(model: nn.Module, inputs: Any, wanted: Results, budget: str) -> tuple[Verdict, str]:
    """A difference is excused only if PyTorch differs as much from itself."""
    fitted = copy.deepcopy(model)
    off, where = _distance(_step(fitted, inputs, koila.fit(fitted, budget)), wanted)
    detail = f"{where} is off by {off:.1g}"
    if off <= TOLERANCE:
        return "passed", detail
    if off < float("inf"):
        if _distance(_step(copy.deepcopy(model), inputs, seed=2), wanted)[0] > TOLERANCE:
            return "random", detail
        if any(_distance(_step(_nudged(model, n), inputs), wanted)[0] > off / 2 for n in range(4)):
            return "ill-conditioned", detail
    return "wrong", detail


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _check_size(module: nn.Module, inputs: object, output: object) -> None:
    if isinstance(output, Tensor) and output.numel() > MAX_ACTIVATION:
        raise ValueError(f"it is not tiny: {type(module).__name__} gives {list(output.shape)}")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error.__cause__ or error).strip()}".splitlines()[0][:240]


@torch.no_grad()
def _prepare(model: nn.Module) -> None:
    for module in model.float().train().modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "drop" in name) and value < 1:
                setattr(module, name, 0.0)
    for weight in model.parameters():  # a zero scale would hide its whole branch
        if weight.is_floating_point() and weight.numel() and weight.min() == weight.max():
            weight.add_(torch.randn_like(weight), alpha=0.1)


@torch.no_grad()
def _nudged(model: nn.Module, seed: int) -> nn.Module:
    _seed(seed)
    model = copy.deepcopy(model)
    for weight in filter(torch.is_floating_point, model.parameters()):
        weight.mul_(1 + NUDGE * torch.finfo(weight.dtype).eps * torch.randn_like(weight))
    return model


def _step(model: nn.Module, inputs: Any, fitted: nn.Module | None = None, seed: int = 1) -> Results:
    _seed(seed)
    call, inputs = model if fitted is None else fitted, copy.deepcopy(inputs)
    outputs = call(**inputs) if isinstance(inputs, dict) else call(*inputs)
    loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else None
    if loss is None:
        generator = torch.Generator().manual_seed(0)
        loss = sum(  # of squares, so that the terms cannot cancel
            (each.nan_to_num(0, 0, 0) - torch.randn(each.shape, generator=generator))
            .square()
            .mean()
            for each in pytree.tree_leaves(outputs)
            if isinstance(each, Tensor) and each.requires_grad and each.numel()
        )
    loss = loss.mean()
    loss.backward()
    results = {"loss": loss}
    results |= {f"grad {k}": v.grad for k, v in model.named_parameters() if v.grad is not None}
    results |= {f"buffer {k}": v for k, v in model.named_buffers()}
    return {key: value.detach().clone() for key, value in results.items()}


def _distance(actual: Results, wanted: Results) -> tuple[float, str]:
    """The worst relative error in the L2 norm, and its tensor."""
    for key in sorted(actual.keys() ^ wanted.keys()):
        return float("inf"), f"{key}, {'extra' if key in actual else 'missing'},"
    sizes = {key: float(value.double().nan_to_num(0, 0, 0).norm()) for key, value in wanted.items()}
    scale = max((size for key, size in sizes.items() if key.startswith("grad ")), default=0)
    errors = []
    for key, value in wanted.items():
        size = sizes[key]
        if key.startswith("grad "):  # one that is zero in theory is held to the others' scale
            size = scale if size < 1e-4 * scale else max(size, 1e-2 * scale)
        elif key.startswith("buffer "):  # and so is the mean of what has been normalised
            size = max(size, 1e-2)
        error = float("inf")
        if (actual[key].shape, actual[key].dtype) == (value.shape, value.dtype):
            difference = (actual[key].double() - value.double()).where(actual[key] != value, 0)
            error = float(difference.nan_to_num(float("inf")).norm()) / max(size, 1e-30)
        errors.append((error, key))
    return max(errors)
