"""Which of a module's results a plan returns, and which of them is the loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from koila._calls import Model
from koila._errors import CaptureError, Error
from koila._trees import Slot, Tree, Withheld, join, split


@dataclass(frozen=True)
class Results:
    tree: Tree
    loss: str | None
    others: tuple[str, ...]  # the tensors that are returned beside it
    differentiable: frozenset[str]
    withheld: Mapping[str, Withheld]
    kinds: Mapping[str, tuple[torch.device, torch.dtype]]  # as the module returns each tensor

    def rebuild(self, loss: Tensor | None, others: Mapping[str, Tensor]) -> Any:
        values: dict[str, Any] = dict(self.withheld)
        for name, tensor in others.items():
            if name not in self.differentiable:
                values[name] = tensor.detach()
            elif loss is not None and loss.requires_grad:
                values[name] = BesideLoss.apply(loss, name, [tensor])  # type: ignore[no-untyped-call]
            else:
                values[name] = tensor
        if self.loss is not None and loss is not None:
            values[self.loss] = loss
        for name, kind in self.kinds.items():
            values[name] = values[name].to(*kind)
        return join(self.tree, values)


class BesideLoss(torch.autograd.Function):
    """A plan that holds its loss differentiates only that. No other gradient may vanish unseen."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, name: str, held: list[Tensor]) -> Tensor:
        ctx.output = name
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise Error(
            f"a gradient has reached the output '{ctx.output}', but the plan differentiates only "
            "the loss that the module returns. Use koila.fit(model, loss=False)"
        )


def choose_results(returned: object, model: Model) -> tuple[Results, dict[str, Tensor]]:
    def withhold(name: str, value: object) -> Withheld:
        return Withheld(name, f"a plan returns tensors, and cannot make a {type(value).__name__}")

    tensors: dict[str, Tensor] = {}
    tree = split(returned, "output", tensors, withhold)
    if not tensors:
        raise CaptureError(f"{model.name} returns a {type(returned).__name__} with no tensor in it")
    loss = _loss_among(tensors, model, alone=isinstance(tree, Slot))
    withheld = {}
    if loss is not None and model.outputs is not None:
        for wanted in model.outputs:
            if not any(_is_within(name, wanted) for name in tensors):
                raise Error(f"{model.name} has no output '{wanted}'. It has {', '.join(tensors)}")
        for name in list(tensors):
            if name != loss and not any(_is_within(name, wanted) for wanted in model.outputs):
                withheld[name] = Withheld(name, "koila.fit's `outputs` leaves it out")
                del tensors[name]
    for name, tensor in tensors.items():
        if free_unbacked_symbols(tensor):
            raise CaptureError(
                f"the size of {model.name}'s '{name}' depends on the data, and an output's cannot. "
                "Return a mask, and select by it outside the fitted module"
            )
    differentiable = frozenset(
        name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()
    )
    if differentiable and loss not in differentiable:
        loss = None
    others = tuple(name for name in tensors if name != loss)
    kinds = {name: (tensor.device, tensor.dtype) for name, tensor in tensors.items()}
    return Results(tree, loss, others, differentiable, withheld, kinds), tensors


def _is_within(name: str, wanted: str) -> bool:
    return name == wanted or name.startswith(f"{wanted}.")


def _loss_among(tensors: Mapping[str, Tensor], model: Model, alone: bool) -> str | None:
    scalars = [
        name for name, each in tensors.items() if each.is_floating_point() and not each.dim()
    ]
    if isinstance(model.loss, str):
        if model.loss in scalars:
            return model.loss
        if any(tensor.requires_grad for tensor in tensors.values()):
            raise Error(
                f"{model.name} returns no scalar called '{model.loss}'. Its scalars are: "
                f"{', '.join(scalars) or 'none'}"
            )
    name = "output" if alone else "loss"
    return name if model.loss is not False and name in scalars else None
