"""The calls below autograd that the compiler's importer knows by another name, or not at all.

Most are backward kernels. Each is the gradient of its forward operator, by Koila's own rules.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from koila._plans import packed
from koila._plans.attention import batched_product
from koila._plans.program import Arguments, NotPlanned, Program, Var

Rule = Callable[[Program, Arguments], Any]

RULES: dict[str, Rule] = {"bmm": batched_product, **packed.RULES}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _picked(a: Arguments, *names: str) -> Arguments:
    return {name: a[name] for name in names if name in a}


def _without(a: Arguments, *names: str) -> Arguments:
    return {name: value for name, value in a.items() if name not in names}


def _zeros(p: Program, size: Sequence[Any]) -> Var:
    return p.op("full", size=size, fill_value=0, dtype=p.dtype)


def _maker(p: Program, result: Var | None) -> tuple[str, Arguments]:
    """The forward call that made an argument of a backward one."""
    if result is None or result.arguments is None:
        raise NotPlanned(p.slot)
    return result.op, result.arguments


def _gradients(p: Program, function: Rule, a: Arguments, by: Sequence[str], *given: Any) -> Any:
    """One for each name in `by`, which is None where that argument is."""
    present = [name for name in by if isinstance(a.get(name), Var)]
    made = p.vjp(
        lambda *xs: function(p, a | dict(zip(present, xs, strict=True))),
        [a[name] for name in present],
        given,
    )
    return [dict(zip(present, made, strict=True)).get(name) for name in by]


def _calling(name: str) -> Rule:
    return lambda p, a: p.op(name, **a)


# Forward operators whose other results only their backward kernels read.


@rule("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention")
@rule("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention")
def _attention(p: Program, a: Arguments) -> list[Var]:
    operands = [a["query"], a["key"], a["value"]]
    # As its gradient will have them, so that the two become one node.
    marked = p.marked(operands) if p.differentiates else operands
    return _attend(p, a | dict(zip(("query", "key", "value"), marked, strict=True)))


def _attend(p: Program, a: Arguments) -> list[Var]:
    named = _picked(a, "query", "key", "value", "dropout_p", "is_causal", "scale", "seed")
    mask = a.get("attn_mask") or a.get("attn_bias")
    return [p.op("scaled_dot_product_attention", **named, attn_mask=mask, enable_gqa=True)]


@rule("nll_loss_forward", "nll_loss2d_forward")
def _class_loss(p: Program, a: Arguments) -> list[Var]:
    logits = _logits_of(a["self"])
    return [p.op("cross_entropy_loss", **a | {"self": logits}) if logits else p.op("nll_loss", **a)]


def _logits_of(x: Var) -> Var | None:
    if x.op != "_log_softmax" or x.arguments is None or x.arguments["half_to_float"]:
        return None
    return x.arguments["self"] if x.arguments["dim"] == 1 else None


@rule("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
def _batch_norm(p: Program, a: Arguments) -> list[Var]:
    named = _picked(a, "input", "weight", "bias", "running_mean", "running_var", "training")
    eps = a.get("eps", a.get("epsilon"))
    return p.ops("_native_batch_norm_legit", 3, **named, momentum=0.0, eps=eps)


@rule("_fused_rms_norm")
def _rms_norm(p: Program, a: Arguments) -> list[Var]:
    return [p.op("rms_norm", **a)]


@rule("_weight_norm_interface")
def _weight_norm(p: Program, a: Arguments) -> list[Var]:
    return [p.op("_weight_norm", **a)]


@rule("log_sigmoid_forward")
def _log_sigmoid(p: Program, a: Arguments) -> list[Var]:
    return [p.op("log_sigmoid", **a)]


@rule("_ctc_loss")
def _ctc_loss(p: Program, a: Arguments) -> list[Var]:
    """As in ATen, only the backward kernel drops infinite losses."""
    return [p.op("koila::ctc_loss", **_without(a, "zero_infinity"))]


@rule("mkldnn_rnn_layer")
def _lstm_layer(p: Program, a: Arguments) -> list[Var]:
    def ordered(x: Var) -> Var:
        return p.op("flip", self=x, dims=[0]) if a["reverse"] else x

    y, hidden, cell = p.ops(
        "lstm",
        3,
        input=ordered(a["input"]),
        hx=[p.op("unsqueeze", self=a[name], dim=0) for name in ("hx_", "cx_")],
        params=[a[f"weight{i}"] for i in range(4 if a["has_biases"] else 2)],
        **{"has_biases": a["has_biases"], "num_layers": 1, "dropout": 0.0},
    )
    return [ordered(y), *(p.op("select", self=x, dim=0, index=0) for x in (hidden, cell))]


# Other names for what the importer has.


def _rename(old: str, new: str, **fixed: Any) -> None:
    RULES[old] = lambda p, a: p.op(new, **a | fixed)


_rename("_cdist_forward", "cdist", compute_mode=2)
_rename("_euclidean_dist", "cdist", compute_mode=1)
_rename("_unsafe_index", "index")
_rename("_unsafe_index_put", "index_put")
_rename("sgn", "sign")
_rename("_grouped_mm", "koila::grouped_mm")
for _name in ("scatter_reduce", "masked_scatter", "masked_scatter_backward"):
    _rename(_name, f"koila::{_name}")


@rule("embedding")
def _embedding(p: Program, a: Arguments) -> Var:
    return p.op("embedding", **_picked(a, "weight", "indices"))


@rule("_prelu_kernel")
def _prelu(p: Program, a: Arguments) -> Var:
    x = a["self"]
    scaled = p.op("mul", self=p.op("clamp", self=x, max=0), other=a["weight"])
    return p.op("where", condition=p.op("gt", self=x, other=0), self=x, other=scaled)


@rule("unfold")
def _unfold(p: Program, a: Arguments) -> Var:
    x, dim, size = a["self"], a["dimension"], a["size"]
    last = p.op("sub", self=p.size(x, dim), other=size - 1)
    starts = p.op("arange", start=0, end=last, step=a["step"])
    index = p.op("add", self=p.op("unsqueeze", self=starts, dim=1), other=p.op("arange", end=size))
    rows = p.op("index_select", self=x, dim=dim, index=index)
    windows = p.op("unflatten", self=rows, dim=dim, sizes=[p.size(starts, 0), size])
    return p.op("movedim", self=windows, source=dim if dim < 0 else dim + 1, destination=-1)


# Operators that are left to LibTorch, a few samples at a time.


def _by_sample(name: str, tensors: str, results: int = 1, least_rank: int = 1) -> None:
    """Samples lie along dimension 0 of `tensors`, and of results that have `least_rank`."""

    def opaque(p: Program, a: Arguments) -> Any:
        given = [key for key, each in a.items() if isinstance(each, Var) and key in operands]
        split = [0 if key in tensors.split() else -1 for key in given] + [0] * results
        a = a | {"function": name, "splits": [split] if p.rank >= least_rank else []}
        return p.op("koila::opaque", **a) if results == 1 else p.ops("koila::opaque", results, **a)

    schema = getattr(torch.ops.aten, name).default._schema
    operands = [each.name for each in schema.arguments if "Tensor" in str(each.type)]
    RULES[name] = opaque


_by_sample("im2col", "self", least_rank=3)
_by_sample("col2im", "self", least_rank=4)
_by_sample("channel_shuffle", "self")
for _rank in (2, 3):
    _by_sample(f"max_unpool{_rank}d", "self indices")
    _by_sample(f"fractional_max_pool{_rank}d", "self random_samples", 2, _rank + 2)
    _by_sample(f"fractional_max_pool{_rank}d_backward", "grad_output self indices")


# Backward kernels that are given a result of the forward call, which leads to its arguments.


def _linked(name: str, link: str, given: str, by: str, forward: Rule | None = None) -> None:
    def backward(p: Program, a: Arguments) -> Any:
        op, arguments = _maker(p, a[link])
        function = forward or RULES.get(op) or (lambda p, a: p.ops(op, 1, **a))
        names = by.split()
        if "attn_bias" in names and not a["grad_input_mask"][3]:
            names.pop()
        return _gradients(p, function, arguments, names, *(a[each] for each in given.split()))

    RULES[name] = backward


for _name in ("flash_attention_for_cpu", "flash_attention", "cudnn_attention"):
    _linked(
        f"_scaled_dot_product_{_name}_backward", "logsumexp", "grad_out", "query key value", _attend
    )
_linked(
    "_scaled_dot_product_efficient_attention_backward",
    *("logsumexp", "grad_out_", "query key value attn_bias", _attend),
)
_linked("native_layer_norm_backward", "rstd", "grad_out", "input weight bias")
_linked("native_group_norm_backward", "rstd", "grad_out", "input weight bias")
_linked("native_batch_norm_backward", "save_invstd", "grad_out", "input weight bias")
_linked("cudnn_batch_norm_backward", "save_var", "grad_output", "input weight bias")
_linked("miopen_batch_norm_backward", "save_var", "grad_output", "input weight bias")
_linked("_fused_rms_norm_backward", "rstd", "grad_out", "input weight")
_linked("_weight_norm_interface_backward", "saved_norms", "grad_w", "v g")
_linked("log_sigmoid_backward", "buffer", "grad_output", "self")
_linked(
    "mkldnn_rnn_layer_backward",
    *("workspace", "grad_output grad_hy grad_cy", "input weight0 weight1 weight2 weight3 hx_ cx_"),
)
for _rank in (2, 3):
    _linked(f"max_pool{_rank}d_with_indices_backward", "indices", "grad_output", "self")
    _linked(f"adaptive_max_pool{_rank}d_backward", "indices", "grad_output", "self")


# Backward kernels that are given the forward call's own arguments.


def _of_self(name: str) -> None:
    def backward(p: Program, a: Arguments) -> Any:
        given = a.get("grad_output") or a["grad_out"]
        arguments = _without(a, "grad_output", "grad_out", "self_is_result")
        return _gradients(p, _calling(name), arguments, ["self"], given)

    RULES[f"{name}_backward"] = backward


for _name in (
    *("gelu", "silu", "mish", "glu", "softplus", "hardswish", "hardsigmoid", "hardtanh"),
    *("leaky_relu", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"),
    *(f"avg_pool{rank}d" for rank in (2, 3)),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
):
    _of_self(_name)


def _of_sizes(name: str, sizes: str, given: str = "grad_output", **renamed: str) -> None:
    """The operator is linear, so any input of the right shape will do."""

    def backward(p: Program, a: Arguments) -> Any:
        rest = {renamed.get(key, key): each for key, each in _without(a, sizes, given).items()}
        function = RULES.get(name, _calling(name))
        return _gradients(p, function, {"self": _zeros(p, a[sizes])} | rest, ["self"], a[given])

    RULES[f"{name}_backward"] = backward


for _name in ("select", "slice", "diagonal"):
    _of_sizes(_name, "input_sizes")
_of_sizes("unfold", "input_sizes", "grad_in", dim="dimension")
for _name in (
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
):
    _of_sizes(_name, "input_size")


def _adaptive_average(rank: int) -> Rule:
    def backward(p: Program, a: Arguments) -> Any:
        size = [p.size(a["grad_output"], dim) for dim in range(-rank, 0)]
        forward = _calling(f"_adaptive_avg_pool{rank}d")
        arguments = {"self": a["self"], "output_size": size}
        return _gradients(p, forward, arguments, ["self"], a["grad_output"])

    return backward


def _grid_sampling(rank: int) -> Rule:
    def backward(p: Program, a: Arguments) -> Any:
        arguments = _without(a, "grad_output", "output_mask")
        forward = _calling(f"grid_sampler_{rank}d")
        return _gradients(p, forward, arguments, ["input", "grid"], a["grad_output"])

    return backward


for _rank in (2, 3):
    RULES[f"_adaptive_avg_pool{_rank}d_backward"] = _adaptive_average(_rank)
    RULES[f"grid_sampler_{_rank}d_backward"] = _grid_sampling(_rank)


@rule("_ctc_loss_backward")
def _ctc_loss_backward(p: Program, a: Arguments) -> Any:
    arguments = _without(a, "grad", "neg_log_likelihood", "log_alpha")
    return _gradients(p, _calling("koila::ctc_loss"), arguments, ["log_probs"], a["grad"])


@rule("convolution_backward")
def _convolution_backward(p: Program, a: Arguments) -> Any:
    given, rank = a["grad_output"], len(a["stride"])
    arguments = _without(a, "grad_output", "bias_sizes", "output_mask")
    arguments["bias"] = _zeros(p, [p.size(given, 1)]) if a["output_mask"][2] and rank else None
    return _gradients(p, _calling("convolution"), arguments, ["input", "weight", "bias"], given)


@rule("embedding_dense_backward")
def _embedding_backward(p: Program, a: Arguments) -> Any:
    table = _zeros(p, [a["num_weights"], p.size(a["grad_output"], -1)])
    arguments = {"weight": table} | _picked(a, "indices", "padding_idx", "scale_grad_by_freq")
    return _gradients(p, _calling("embedding"), arguments, ["weight"], a["grad_output"])


@rule("_prelu_kernel_backward")
def _prelu_backward(p: Program, a: Arguments) -> list[Var]:
    x, given = a["self"], a["grad_output"]
    positive = p.op("gt", self=x, other=0)
    return [
        p.op(
            "where",
            condition=positive,
            self=given,
            other=p.op("mul", self=given, other=a["weight"]),
        ),
        p.op("masked_fill", self=p.op("mul", self=given, other=x), mask=positive, value=0),
    ]


@rule("nll_loss_backward", "nll_loss2d_backward")
def _class_loss_backward(p: Program, a: Arguments) -> Any:
    arguments = _without(a, "grad_output", "total_weight")
    return _gradients(p, _calling("nll_loss"), arguments, ["self"], a["grad_output"])


@rule("_log_softmax_backward_data")
def _log_softmax_backward(p: Program, a: Arguments) -> Any:
    given, loss = a["grad_output"], a["grad_output"].arguments
    logits = _logits_of(a["output"])
    if logits and loss and given.op.startswith("nll_loss") and loss["self"] is a["output"]:
        # As one loss, the one-hot gradient between the two is never made.
        arguments = _without(loss, "grad_output", "total_weight") | {"self": logits}
        forward = _calling("cross_entropy_loss")
        return _gradients(p, forward, arguments, ["self"], loss["grad_output"])
    given, y = _wide(p, given), _wide(p, a["output"])
    total = p.op("sum", self=given, dim=[a["dim"]], keepdim=True)
    return p.op("sub", self=given, other=p.op("mul", self=p.op("exp", self=y), other=total))


# Backward kernels that are given only the forward call's result.


def _wide(p: Program, x: Var) -> Var:
    return p.cast(x, torch.float64 if p.dtype == torch.float64 else torch.float32)


@rule("_softmax_backward_data")
def _softmax_backward(p: Program, a: Arguments) -> Any:
    y = a["output"]
    if y.op in ("_softmax", "_safe_softmax"):
        return _gradients(p, _calling(y.op), y.arguments, ["self"], a["grad_output"])
    given, y = _wide(p, a["grad_output"]), _wide(p, y)
    total = p.op("sum", self=p.op("mul", self=given, other=y), dim=[a["dim"]], keepdim=True)
    return p.op("mul", self=p.op("sub", self=given, other=total), other=y)


@rule("sigmoid_backward")
def _sigmoid_backward(p: Program, a: Arguments) -> Var:
    y = _wide(p, a["output"])
    scaled = p.op("mul", self=_wide(p, a["grad_output"]), other=p.op("rsub", self=y, other=1))
    return p.op("mul", self=scaled, other=y)


@rule("tanh_backward")
def _tanh_backward(p: Program, a: Arguments) -> Var:
    y = _wide(p, a["output"])
    slope = p.op("rsub", self=p.op("mul", self=y, other=y), other=1)
    return p.op("mul", self=_wide(p, a["grad_output"]), other=slope)


@rule("elu_backward")
def _elu_backward(p: Program, a: Arguments) -> Var:
    x, low = _wide(p, a["self_or_result"]), a["alpha"] * a["scale"]
    if a["is_result"]:
        below = p.op("add", self=x, other=low)
    else:
        below = p.op("exp", self=p.op("mul", self=x, other=a["input_scale"]))
        below = p.op("mul", self=below, other=low)
    below = p.op("mul", self=below, other=a["input_scale"])
    slope = p.op("where", condition=p.op("le", self=x, other=0), self=below, other=a["scale"] * 1.0)
    return p.op("mul", self=_wide(p, a["grad_output"]), other=slope)


@rule("threshold_backward")
def _threshold_backward(p: Program, a: Arguments) -> Var:
    below = p.op("le", self=a["self"], other=a["threshold"])
    return p.op("masked_fill", self=a["grad_output"], mask=below, value=0)


@rule("native_dropout_backward")
def _dropout_backward(p: Program, a: Arguments) -> Var:
    kept = p.op("mul", self=a["grad_output"], other=a["mask"])
    return p.op("mul", self=kept, other=a["scale"] if math.isfinite(a["scale"]) else 0)
