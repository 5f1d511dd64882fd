"""From PyTorch's OpInfo samples to functions of tensors, and the numbers to try them at."""

import random
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from aten_calls import Function, tensors_in
from opinfo_extras import extra_opinfos
from torch import Tensor
from torch.testing._internal import common_methods_invocations as invocations
from torch.utils._pytree import tree_flatten, tree_unflatten

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool)
KINKS = torch.tensor([-6, -3, -1, -0.5, 0, 0.5, 1, 2, 3, 6])

# On these PyTorch itself ends the process, or reads memory that nothing has written.
CRASHES_WHEN_EMPTY = re.compile("batch_norm|weight_norm|pdist|sparse|multi.*_margin")
CRASHES_AT_NAN = re.compile("grid_sample")

# Saving and restoring the generator around each call would be recorded too.
invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Case:
    label: str
    function: Function
    inputs: list[Tensor]
    sample: Any
    decomposed: bool = False
    varied: bool = True  # it is tried at other numbers than the sample's too


def seed(number: int) -> None:
    """`torch.manual_seed` also formats the stack for each kind of device."""
    torch.default_generator.manual_seed(number)


def all_opinfos() -> dict[str, Any]:
    return {op.full_name: op for op in [*invocations.op_db, *extra_opinfos()]}


def samples_of(op: Any, dtype: torch.dtype) -> list[Any]:
    if dtype not in op.supported_dtypes("cpu"):
        return []
    trains = dtype.is_floating_point and op.supports_autograd
    trains = trains and dtype in op.supported_backward_dtypes("cpu")
    seed(0)
    random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        # `op.sample_inputs` reads the source of the whole stack, which under pytest takes longer
        # than all the checks.
        samples = list(op.sample_inputs_func(op, "cpu", dtype, trains))
    for sample in samples:
        # Attention's dropout would leave nothing to compare.
        if "dropout_p" in sample.kwargs:
            sample.kwargs["dropout_p"] = 0.0
        # Ties in a long row have no order unless the sort is stable, which Koila's always is.
        if op.name in ("sort", "argsort") and not sample.args:
            sample.kwargs["stable"] = True
        if op.name == "nn.functional.multi_head_attention_forward":
            sample.args = (*sample.args[:9], 0.0, *sample.args[10:])
    return samples


def case_of(label: str, call: Callable[..., Any], sample: Any) -> Case:
    # A torch.Size would come back as a tuple.
    leaves, tree = tree_flatten(
        ((sample.input, *sample.args), sample.kwargs), lambda x: isinstance(x, torch.Size)
    )
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]

    def function(*tensors: Tensor) -> Any:
        filled = list(leaves)
        for place, x in zip(places, tensors, strict=True):
            filled[place] = x
        args, kwargs = tree_unflatten(filled, tree)
        return call(*args, **kwargs)

    inputs = [leaves[i].detach().clone().requires_grad_(leaves[i].requires_grad) for i in places]
    return Case(label, function, inputs, sample)


def in_place(call: Callable[..., Any]) -> Callable[..., Any]:
    def function(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = x.clone()
        call(x, *args, **kwargs)
        return x

    return function


def written_through(function: Function) -> Function:
    """The inputs after a write to the result, which reaches them if that is a view."""

    def both(*tensors: Tensor) -> Any:
        copies = [x.clone() for x in tensors]
        result = tensors_in(function(*copies))[0]
        return result.mul_(3), *copies

    return both


def shares_memory(case: Case) -> bool:
    try:
        with torch.no_grad():
            result = tensors_in(case.function(*case.inputs))[0]
        return any(torch._C._is_alias_of(result, x) for x in case.inputs)  # type: ignore[attr-defined]
    except Exception:  # PyTorch refuses the sample, or gives no tensor
        return False


def emptied(case: Case) -> Case:
    """With no rows in the first input, and in those that have as many."""
    rows = case.inputs[0].shape[:1]
    inputs = [
        x.detach()[:0].requires_grad_(x.requires_grad) if rows and x.shape[:1] == rows else x
        for x in case.inputs
    ]
    return replace(case, label=f"{case.label}, empty", inputs=inputs, varied=False)


def cases_of(op: Any, label: str, sample: Any, dtype: torch.dtype) -> Iterator[Case]:
    case = replace(case_of(label, op.op, sample), varied=not CRASHES_AT_NAN.search(op.name))
    yield case
    yield replace(case, label=f"{label}, decomposed", decomposed=True)
    if dtype != torch.float32 or not case.inputs:
        return
    if not CRASHES_WHEN_EMPTY.search(op.full_name):
        yield emptied(case)
    for alias in op.aliases:
        yield replace(case_of(f"{label}, as {alias.name}", alias.op, sample), varied=False)
    if op.inplace_variant and not sample.broadcasts_input and isinstance(sample.input, Tensor):
        changed = case_of(f"{label}, in place", in_place(op.inplace_variant), sample)
        yield replace(changed, varied=False)
    if shares_memory(case) and op.name != "uniform":
        yield replace(
            case,
            label=f"{label}, written to",
            function=written_through(case.function),
            varied=False,
        )


def sprinkled(x: Tensor, share: float, values: Tensor | float) -> Tensor:
    chosen = torch.rand(x.shape)
    return torch.where((chosen < share) | (chosen == chosen.min()), values, x)


def tied(x: Tensor) -> Tensor:
    """Few numbers, at which functions have kinks, and near the sample's own, which are valid."""
    drawn = KINKS[torch.randint(len(KINKS), x.shape)]
    return drawn.clamp(x.min().floor().item(), x.max().ceil().item())


def infinite(x: Tensor) -> Tensor:
    return sprinkled(x, 0.03, torch.randn(x.shape).sign() * torch.inf)


def constant_rows(x: Tensor) -> Tensor:
    return x[..., :1].expand(x.shape) if x.dim() else x


# Each changes all the inputs, or else one of them.
VARIANTS: dict[str, tuple[Callable[[Tensor], Tensor], bool]] = {
    "zeros": (lambda x: sprinkled(x, 0.4, 0.0), True),
    "all zeros": (torch.zeros_like, False),
    "ties": (tied, True),
    "constant rows": (constant_rows, True),
    "hundreds": (lambda x: x * 64, False),
    "infinities": (infinite, False),
    "NaN": (lambda x: sprinkled(x, 0.03, torch.nan), False),
}


def variants_of(case: Case) -> dict[str, list[Tensor]]:
    """Settings, such as class weights, are the inputs that have no gradient. They stay."""
    trains = any(x.requires_grad for x in case.inputs)
    free = [
        i
        for i, x in enumerate(case.inputs)
        if x.is_floating_point() and x.numel() and x.requires_grad == trains
    ]
    variants = {"as given": case.inputs}
    for name, (change, of_all) in VARIANTS.items() if case.varied and free else ():
        variants[name] = inputs = list(case.inputs)
        for i in free if of_all else [free[int(torch.randint(len(free), ()))]]:
            changed = change(inputs[i].detach().nan_to_num()).to(inputs[i].dtype)
            inputs[i] = changed.contiguous().requires_grad_(trains)
    return variants
