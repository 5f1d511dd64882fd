"""An operator with its operands' types and other arguments. PyTorch gives its results' types."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from koila._graph.keys import plain_pytorch
from koila._graph.types import TensorType, contiguous_type, memory_order, type_of

aten = torch.ops.aten

PLANNED_TYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)
UNPACKING = tuple(
    f"bitsandbytes::{name}" for name in ("dequantize_blockwise", "dequantize_4bit", "gemm_4bit")
)
PRODUCTS = ("mm", "conv", "attention", "rnn", "dist", "linear")

_structures: dict[Hashable, int] = {}


class Call:
    """Calls with one `structure` differ only in their operands' sizes and in their `numbers`."""

    def __init__(
        self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], seeded: bool
    ) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.name: str = op._schema.name
        self.seeded = seeded  # it has one more operand, the seed of its random numbers
        self.failure: Exception | None = None  # why PyTorch cannot tell its results' types
        self.results: list[TensorType | None] = []
        try:
            self._infer()
        except Exception as error:
            self.failure = error.with_traceback(None)

        operands = [each for each in _flat(self.named().values()) if type(each) is TensorType]
        types = [*operands, *(each for each in self.results if each is not None)]
        self.single = self.failure is None and self.layout.is_leaf() and any(self.results)
        # Attention's state of a generator has a type that plans lack, and no plan reads it.
        foreign = any(each.dtype not in PLANNED_TYPES for each in types)
        known = self.name.startswith("aten::") or op._name in UNPACKING
        self.whole = not known or (foreign and "attention" not in self.name)
        self.is_product = is_product(self.name)
        floating = all(each.dtype.is_floating_point for each in types)
        self.can_fail = self.whole or not (
            op.is_view or (floating and (self.is_product or torch.Tag.pointwise in op.tags))
        )

        numbers: list[int | float] = []
        parameters = {each.name: each.real_type for each in op._schema.arguments}
        form = tuple(
            (name, _abstract(value, is_number(parameters[name]), numbers))
            for name, value in self.named().items()
        )
        self.numbers = tuple(numbers)
        made = tuple(each and (each.dtype, len(each.shape)) for each in self.results)
        self.structure = _structures.setdefault((op, form, made, seeded), len(_structures))

    def named(self) -> dict[str, Any]:
        names = (each.name for each in self.op._schema.arguments)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    def run(self, operands: Sequence[Tensor]) -> list[Any]:
        """In plain PyTorch. A value has no layout, so a view of it may have to be a copy."""
        remaining = iter(operands)
        args, kwargs = self._with(lambda _: next(remaining))
        op = aten.reshape.default if self.op in RESHAPES else self.op
        return pytree.tree_leaves(op(*args, **kwargs))

    def _with(self, operand: Callable[[TensorType], Any]) -> tuple[list[Any], dict[str, Any]]:
        args = [_filled(each, operand) for each in self.args]
        return args, {name: _filled(each, operand) for name, each in self.kwargs.items()}

    def _infer(self) -> None:
        logger = logging.getLogger(fake_tensor.__name__)  # it would print each failure
        disabled, logger.disabled = logger.disabled, True
        try:
            with _disable_current_modes(), plain_pytorch(python=True), _new_fake_mode():
                args, kwargs = self._with(_fake)
                made = TYPE_RULES.get(self.name, self.op)(*args, **kwargs)
        finally:
            logger.disabled = disabled
        results, self.layout = pytree.tree_flatten(made)
        self.constants = [None if isinstance(each, Tensor) else each for each in results]
        if self.name.startswith("aten::quantize"):
            raise NotImplementedError(f"{self.name} returns no dense tensor")
        if not self.op._schema.returns:
            raise NotImplementedError(f"{self.name} is called for its effect")
        for result in results:
            if not (is_dense_tensor(result) or type(result) in (type(None), bool, int)):
                raise NotImplementedError(f"{self.name} returns more than dense tensors and sizes")
            kind = type_of(result) if isinstance(result, Tensor) else None
            if kind and not self.op.is_view and (kind.offset or memory_order(kind) is None):
                kind = kind.contiguous()
            self.results.append(kind)


def is_product(name: str) -> bool:
    return any(word in name for word in PRODUCTS)


def is_dense_tensor(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.device.type == "meta")
    )


def is_number(kind: Any) -> bool:
    """A size or a scalar, which may change between steps. A plain `int` names a dimension."""
    if kind.kind() in ("ListType", "OptionalType"):
        return is_number(kind.getElementType())
    return kind.kind() in ("SymIntType", "NumberType", "FloatType", "TensorType")


def is_variable(value: object) -> bool:
    """Zeros have two signs and NaN equals nothing, so such floats belong to the structure."""
    return type(value) is int or (type(value) is float and value != 0 and math.isfinite(value))


def _abstract(value: Any, varies: bool, numbers: list[int | float]) -> Hashable:
    if type(value) is TensorType:
        return value.dtype, len(value.shape)
    if type(value) is list:
        return tuple(_abstract(each, varies, numbers) for each in value)
    if varies and is_variable(value):
        numbers.append(value)
        return type(value).__name__
    return repr(value)


def _filled(value: Any, operand: Callable[[TensorType], Any]) -> Any:
    if type(value) is list:
        return [_filled(each, operand) for each in value]
    return operand(value) if type(value) is TensorType else value


def _flat(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if type(value) is list else (value,)


def _new_fake_mode() -> fake_tensor.FakeTensorMode:
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
    mode.cache_enabled = False  # it has no limit, and each call is inferred once
    return mode


def _fake(kind: TensorType) -> Tensor:
    storage = torch.empty(kind.offset + kind.extent, dtype=kind.dtype, device=kind.device)
    return storage.as_strided(kind.shape, kind.strides, kind.offset)


def _grouped_product(a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Any:
    """PyTorch's own rule is that of one GPU kernel, which takes only bfloat16."""
    groups = offs.shape if offs is not None and a.dim() == b.dim() else ()
    shape = (*(a.shape[:-2] if b.dim() == 3 else groups), a.shape[-2], b.shape[-1])
    kind = contiguous_type(shape, a.dtype, a.device)
    return _fake(kind)


def _ctc_loss(log_probs: Tensor, targets: Tensor, *_: Any, **__: Any) -> Any:
    """Its targets have been padded to the longest."""
    time, batch, _classes = log_probs.shape
    return log_probs.new_empty(batch), log_probs.new_empty(batch, time, 2 * targets.shape[1] + 1)


def _ctc_gradient(given: Tensor, log_probs: Tensor, *_: Any, **__: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape)


RESHAPES = (aten.view.default, aten._unsafe_view.default)
TYPE_RULES: dict[str, Callable[..., Any]] = {
    "aten::_grouped_mm": _grouped_product,
    "aten::_ctc_loss": _ctc_loss,
    "aten::_ctc_loss_backward": _ctc_gradient,
}
