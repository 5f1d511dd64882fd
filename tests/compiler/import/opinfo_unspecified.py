"""Where PyTorch's result is not specified, and what is checked in its place."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from aten_calls import Function, Run
from opinfo_cases import Case, case_of
from opinfo_judge import SPACING, Results
from torch import Tensor

Law = Callable[[str, Results, Run, Case], bool]


def anything(key: str, got: Results, run: Run, case: Case) -> bool:
    """Uninitialised memory has only a type."""
    return True


def is_finite(key: str, got: Results, run: Run, case: Case) -> bool:
    return bool(got[key].isfinite().all())


def is_in_range(key: str, got: Results, run: Run, case: Case) -> bool:
    """[0, 1), or the range that `uniform` is given, whose end PyTorch too may round to."""
    y = got[key]
    if not case.label.startswith("uniform"):
        return bool(((y >= 0) & (y < 1)).all())
    low, high = case.sample.args
    return bool(((y >= low) & (y <= high)).all())


def is_coin(key: str, got: Results, run: Run, case: Case) -> bool:
    y, chance = got[key], run.inputs[0]
    if key.startswith("grad/"):
        return not y.any()
    return bool((((y == 0) & (chance != 1)) | ((y == 1) & (chance != 0))).all())


def is_dropout(key: str, got: Results, run: Run, case: Case) -> bool:
    """Each element is scaled or 0, and the gradient has the same mask."""
    x, y = run.inputs[0].detach(), got["output/y0"]
    source = run.output_gradients[0] if key.startswith("grad/") else x
    scaled = (source.double() / (1 - case.sample.kwargs.get("p", 0.5))).to(x.dtype)
    is_kept = torch.isclose(got[key], scaled, 2 * SPACING[x.dtype], 1e-7, equal_nan=True)
    unseen = (x == 0) | ~x.isfinite()
    is_dropped = (got[key] == 0) | (~source.isfinite() & got[key].isnan())
    return bool(
        torch.where(unseen, is_kept | is_dropped, torch.where(y == 0, is_dropped, is_kept)).all()
    )


LAWS: dict[str, Law] = {
    "empty": anything,
    "empty_like": anything,
    "new_empty": anything,
    "empty_strided": anything,
    "new_empty_strided": anything,
    "empty_permuted": anything,
    "pca_lowrank": is_finite,
    "svd_lowrank": is_finite,
    "randn": is_finite,
    "randn_like": is_finite,
    "rand_like": is_finite,  # this OpInfo calls randn_like
    "extra.rand": is_in_range,
    "uniform": is_in_range,
    "bernoulli": is_coin,
}


def law_of(name: str, case: Case) -> Law | None:
    if name.startswith("nn.functional.dropout"):
        settings = case.sample.kwargs
        is_random = settings.get("training", True) and 0 < settings.get("p", 0.5) < 1
        return is_dropout if is_random else None
    return LAWS.get(name)


def first_of_ties(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return (values.narrow(dim, 0, k), indices.narrow(dim, 0, k)) if x.dim() else (values, indices)


def hiding_later_keys(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """A causal mask hides a score that is not finite in PyTorch's fused kernels, and makes NaN of
    it in the unfused one. Koila's choice is the first, which this spells out."""
    inputs = (query, key, value)
    if not options.get("is_causal") or all(x.isfinite().all() for x in inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in inputs)
    k, v = (x[..., : q.size(-2), :] for x in (k, v))  # no query sees the rest
    if options.get("enable_gqa"):
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q @ k.mT * (options.get("scale") or q.size(-1) ** -0.5)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v).to(query.dtype)


def reference_for(name: str, case: Case) -> Function:
    """`topk` may choose any of several equal elements. Koila's choice is the first."""
    if name == "nn.functional.scaled_dot_product_attention":
        return case_of(name, hiding_later_keys, case.sample).function
    return case_of(name, first_of_ties, case.sample).function if name == "topk" else case.function


def undefined_conversion(key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """C++ does not say what integer a float becomes if it is out of range."""
    x, limits = run.inputs[0].detach().double().trunc(), torch.iinfo(wanted.dtype)
    return ~((x >= limits.min) & (x <= limits.max))


def either_not_finite(key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """Whether an infinity stays one or becomes NaN depends on the order of a kernel's steps."""
    return ~got.isfinite() & ~wanted.isfinite()


def last_bit_of_mean(key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """With no variance, a normalisation multiplies the mean's rounding by 1 / sqrt(eps)."""
    x, *others = (each.detach().float() for each in run.inputs)
    open_elements = either_not_finite(key, run, got, wanted)
    if key not in ("output/y0", "grad/x1") or not x.dim() or not (x == x[..., :1]).all():
        return open_elements
    weight = max([1.0, *(float(each.abs().max()) for each in others)])
    if key == "grad/x1":  # the weight's, which sums such elements times gradients of at most 1
        weight = x.numel() / max(got.numel(), 1)
    bound = 2**-23 * float(x.abs().max()) * weight / 1e-5**0.5
    return open_elements | ((got - wanted).abs() <= bound)


def gradient_at_nan(key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """PyTorch's vectorised loops and its scalar loops disagree on it."""
    return run.inputs[0].isnan() if key == "grad/x0" else torch.tensor(False)


def which_nan(pooled: int, key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """Any NaN in a window may be taken for its largest element."""
    if key != "output/y1":
        return gradient_at_nan(key, run, got, wanted)
    is_nan = run.inputs[0].isnan().flatten(-pooled)
    both = [is_nan.gather(-1, x.flatten(-pooled)) for x in (got, wanted)]
    return (both[0] & both[1]).view(got.shape)


def zero_times_infinity(key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """A product with a 0 in it is NaN or 0 if the rest overflows, by the order of its factors."""
    x = run.inputs[0].detach()
    overflows = ~x.abs().clamp(min=1).prod().isfinite()
    # In float16, PyTorch's partial products overflow too.
    lost = (got.isnan() & (x == 0).any()) | (~wanted.isfinite() & (x.dtype == torch.float16))
    return either_not_finite(key, run, got, wanted) | (overflows & lost)


def distance_to_nan(key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    """For p = inf the CPU's kernel skips a NaN, and multiplies a mask into the gradient."""
    is_finite = all(x.isfinite().all() for x in run.inputs)
    differs = wanted.isnan() | (got == 0) if key.startswith("grad/") else got.isnan()
    return differs & (not is_finite)


# Each gives the elements that have no one right value.
UNSPECIFIED: dict[str, Callable[[str, Run, Tensor, Tensor], Tensor]] = {
    "byte|char|short|int|long": undefined_conversion,
    r".*(batch|group|instance|layer)_norm.*": last_bit_of_mean,
    r"(masked\.)?(var|std).*": either_not_finite,
    r".*(adaptive_avg_pool|interpolate|upsample).*": either_not_finite,
    r".*with_logits|.*conv.*|.*attention.*": either_not_finite,
    "cdist": distance_to_nan,
    r"nn\.functional\.([cs]?elu|hardtanh|relu6|hardswish)": gradient_at_nan,
    **{f".*adaptive_max_pool{n}d": partial(which_nan, n) for n in (1, 2, 3)},
    r"(masked\.)?(cum)?prod": zero_times_infinity,
}


def unspecified(name: str, key: str, run: Run, got: Tensor, wanted: Tensor) -> Tensor:
    for pattern, rule in UNSPECIFIED.items():
        if re.fullmatch(pattern, name):
            return rule(key, run, got, wanted)
    return torch.tensor(False)
