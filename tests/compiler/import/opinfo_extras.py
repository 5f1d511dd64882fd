"""Samples for the imported operators, and the forms of them, that PyTorch has none for."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing._internal.common_dtype import floating_types_and
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

aten = torch.ops.aten
IMAGE = (2, 3, 5, 6)
REPEATS = [0, 2, 0, 0, 2]


def recurrent(layer: Callable[..., Any], gates: int) -> tuple[Any, ...]:
    def function(x: Tensor, state: Tensor, *weights: Tensor) -> Any:
        first = [state, state * 2] if gates == 4 else state
        return layer(x, first, [w / 4 for w in weights], True, 1, 0.0, True, False, False)

    return function, (3, 2, 5), (1, 2, 4), (4 * gates, 5), (4 * gates, 4), *[(4 * gates,)] * 2


def batch_norm(layer: Any, *mode: bool) -> tuple[Any, ...]:
    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return layer(x, weight, bias, x.new_zeros(3), x.new_ones(3), *mode, 0.1, 1e-5)[0]

    return function, IMAGE, (3,), (3,)


def encoder_layer(x: Tensor, square: Tensor, packed: Tensor, vector: Tensor) -> Any:
    """The fused layers have no gradient."""
    x, square, packed, vector = (each.detach() / 4 for each in (x, square, packed, vector))
    attention = (4, 2, packed, vector.repeat(3), square, vector)
    norms, dense = (vector,) * 4, (square, vector) * 2
    return (
        aten._native_multi_head_attention(x, x, x, *attention),
        aten._transformer_encoder_layer_fwd(x, *attention, True, False, 1e-5, *norms, *dense),
    )


def index(*numbers: Any) -> Tensor:
    return torch.tensor(numbers)


def write_diagonal(x: Tensor, y: Tensor) -> Tensor:
    x = x.clone()
    x.diagonal(1).copy_(y)
    return x


# A function, and the shapes of its arguments.
EXTRAS: dict[str, tuple[Any, ...]] = {
    "__and__": (
        lambda x, y: [getattr(aten, f"__{op}__")(x > 0, y > 0) for op in ("and", "or", "xor")],
        (5,),
        (5,),
    ),
    "_convolution": (
        lambda x, w: aten._convolution(
            x, w, None, [1], [1], [1], False, [0], 1, False, False, True, True
        ),
        (2, 3, 5),
        (4, 3, 2),
    ),
    "_convolution_mode": (
        lambda x, w: aten._convolution_mode(x, w, None, [1], "same", [1], 1),
        (2, 3, 5),
        (4, 3, 2),
    ),
    "_native_batch_norm_legit_functional": batch_norm(
        aten._native_batch_norm_legit_functional, True
    ),
    "_native_batch_norm_legit_no_training": batch_norm(aten._native_batch_norm_legit_no_training),
    "_transformer_encoder_layer_fwd": (encoder_layer, (2, 3, 4), (4, 4), (12, 4), (4,)),
    "_upsample_bicubic2d_aa": (lambda x: aten._upsample_bicubic2d_aa(x, [3, 4], False), IMAGE),
    "_upsample_nearest_exact2d": (lambda x: aten._upsample_nearest_exact2d(x, [7, 4]), IMAGE),
    "_weight_norm": (lambda v, g: aten._weight_norm(v, g, 0), (3, 5), (3, 1)),
    "alias": (aten.alias, (3, 4)),
    "any.no_dims": (lambda x: [(x > 0).any(()), (x > 0).all(())], (3, 4)),
    "contiguous": (lambda x: aten.contiguous(x.t()), (3, 4)),
    "copy": (aten.copy, (3, 4), (4,)),
    "diagonal.written": (write_diagonal, (4, 5), (4,)),
    "frobenius_norm": (lambda x: aten.frobenius_norm(x, [0, 1]), (3, 4)),
    "gru": recurrent(torch.gru, 3),
    "index_copy.repeats": (lambda x, y: x.index_copy(0, index(*REPEATS), y), (3, 4), (5, 4)),
    "index_put.repeats": (lambda x, y: x.index_put((index(*REPEATS),), y), (3, 4), (5, 4)),
    "interpolate.near_whole": (
        lambda x: [
            F.interpolate(y, scale_factor=scale, mode=mode)
            for scale in (1.1, 2.1)
            for y, mode in ((x[0], "linear"), (x[0], "nearest"), (x, "nearest"), (x, "bilinear"))
        ],
        IMAGE,
    ),
    "lift_fresh_copy": (aten.lift_fresh_copy, (3,)),
    "lstm": recurrent(torch.lstm, 4),
    "native_dropout.eval": (lambda x: aten.native_dropout(x, 0.0, False)[0], (3, 4)),
    "masked_select": (
        lambda x: x.masked_select(index(1, 0, 1, 1) > 0).cumsum(0).tanh().sum(),
        (3, 4),
    ),
    "nll_loss": (lambda x: aten.nll_loss(x, index(0, 3, 1)), (3, 4)),
    "nll_loss2d": (lambda x: aten.nll_loss2d(x, index([[0, 3]], [[1, 1]])), (2, 4, 1, 2)),
    "one_hot": (lambda x: F.one_hot((x > 0).long(), 3), (3, 4)),
    "nonzero_numpy": (aten.nonzero_numpy, (3, 4)),
    "norm.old": (lambda x: [aten.norm(x, p, [1]) for p in (0.5, 1, 2, 3)], (3, 4)),
    "pad.by_name": (
        lambda x: [
            getattr(aten, f"{mode}_pad{rank}d")(y, [1, 2] * rank)
            for mode in ("reflection", "replication")
            for rank, y in enumerate((x[0], x, x), 1)
        ],
        IMAGE,
    ),
    "rand": (lambda x: [torch.rand(64, 64, dtype=x.dtype), torch.rand_like(x)], (64, 64)),
    "rnn_relu": recurrent(torch.rnn_relu, 1),
    "rnn_tanh": recurrent(torch.rnn_tanh, 1),
    "scatter.repeats": (
        lambda x, y: x.scatter(1, index(REPEATS, REPEATS[::-1]), y),
        (2, 3),
        (2, 5),
    ),
    "type_as": (lambda x: aten.type_as(x, index(1.0)), (3,)),
}


def opinfo_of(name: str, function: Callable[..., Any], *shapes: tuple[int, ...]) -> Any:
    def samples(op: Any, device: str, dtype: torch.dtype, trains: bool, **_: Any) -> Iterator[Any]:
        for _draw in range(2):
            first, *rest = ((torch.randn(s) * 2).to(dtype).requires_grad_(trains) for s in shapes)
            yield SampleInput(first, args=tuple(rest))  # type: ignore[no-untyped-call]

    dtypes = floating_types_and(torch.float16, torch.bfloat16)  # type: ignore[no-untyped-call]
    return OpInfo(f"extra.{name}", op=function, dtypes=dtypes, sample_inputs_func=samples)


def extra_opinfos() -> list[Any]:
    return [opinfo_of(name, *entry) for name, entry in EXTRAS.items()]
