"""Spells out autocast's casts, which happen below the level that torch.export records."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from koila._trees import tensors_in

DEVICES = ("cpu", "cuda")


def autocast_devices() -> tuple[str, ...]:
    """The kinds of device for which autocast is on. Each node is marked with them."""
    return tuple(filter(torch.is_autocast_enabled, DEVICES))


def spell_out_casts(program: GraphModule) -> None:
    """Afterwards the graph gives the recorded types with autocast off, and its blocks say off."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for module in program.modules():
            for node in list(module.graph.nodes) if isinstance(module, GraphModule) else ():
                if node.target is torch.ops.higher_order.wrap_with_autocast:
                    node.update_arg(2, False)
                elif isinstance(node.target, torch._ops.OpOverload):
                    _cast_operands(node)


def _cast_operands(node: Node) -> None:
    """Each of autocast's policies converts all floating operands to the type of the result."""
    result = next(tensors_in(node.meta.get("val")), None)
    devices = node.meta.get("custom", {}).get("autocast", ())
    if result is None or not _is_eligible(result) or result.device.type not in devices:
        return
    others = [
        operand
        for operand in node.all_input_nodes
        if _is_eligible(operand.meta.get("val")) and operand.meta["val"].dtype != result.dtype
    ]
    for operand in others if others and _is_autocast(node, result) else ():
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(torch.ops.aten.to.dtype, (operand, result.dtype))
        cast.meta = node.meta | {"val": operand.meta["val"].to(result.dtype)}
        node.replace_input_with(operand, cast)


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def _is_autocast(node: Node, result: Tensor) -> bool:
    """The operator has a policy, or is made of ones that have, as einsum is."""
    operator: Any = node.target
    key = f"Autocast{result.device.type.upper()}"
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return True
    if operator.is_view or operator._schema.is_mutable or torch.Tag.pointwise in operator.tags:
        return False
    if result.dtype == torch.float32:  # widening changes no value, whoever does it
        return True
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    try:
        return next(tensors_in(operator(*args, **kwargs))).dtype != result.dtype
    except (RuntimeError, AssertionError):  # it takes no mixed types by itself
        return True
