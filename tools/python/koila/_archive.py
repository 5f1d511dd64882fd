"""Writes a trace as the compiler reads it: the graph, without the weights."""

import gc
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from koila import _core
from koila._assumptions import Fingerprints
from koila._calls import Call
from koila._errors import CaptureError
from koila._trace import Trace, quiet

WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass
class Archive:
    capture: _core.Capture
    lent: dict[str, Tensor]  # by their names in the plan
    device: torch.device


def write_archive(name: str, traced: Trace, call: Call) -> Archive:
    program = traced.program
    weights = _weights_read(traced)
    device = _device_of(name, [weights[key] for key in weights if key in traced.weights], call)
    learns = bool(traced.results.differentiable)
    names: dict[int, str] = {}
    for key, weight in traced.weights.items():
        names.setdefault(id(weight), key)

    _refuse_untying(weights, traced)
    lent: dict[str, tuple[str, Tensor, bool, list[int]]] = {}
    forms: dict[int, tuple[str, Tensor, bool, list[int]]] = {}
    for key, weight in weights.items():
        if key not in traced.weights:
            traced.assumptions.add(key, _layout_of(weight))
        must_lend = key in traced.weights or weight.requires_grad
        if weight.numel() == 0 or not (
            must_lend or (weight.is_contiguous() and weight.device == device)
        ):
            traced.assumptions.add(key, _version_of(weight))  # the plan gets a copy of it
            continue
        if id(weight) not in forms:
            tensor, order = _contiguous_form(weight)
            trains = learns and weight.requires_grad
            forms[id(weight)] = names.setdefault(id(weight), key), tensor, trains, order
            if order:  # a view does not follow an assignment to .data
                traced.assumptions.add(key, _memory_of(weight))
        lent[key] = forms[id(weight)]

    for key, weight in traced.weights.items():  # the other names of tied weights
        if id(weight) in forms:
            lent.setdefault(key, forms[id(weight)])

    # A stand-in takes the place of all that the compiler need not read.
    for key in {*lent, *traced.weights.keys() - weights.keys()}:
        for table in (program.state_dict, program.constants):
            if key in table:
                is_parameter = isinstance(table[key], nn.Parameter)
                table[key] = nn.Parameter(torch.zeros(1)) if is_parameter else torch.zeros(1)
    for table in (program.state_dict, program.constants):
        for key, value in table.items():
            if isinstance(value, Tensor) and not value.is_cpu:
                copy = value.detach().cpu()
                table[key] = nn.Parameter(copy, False) if isinstance(value, nn.Parameter) else copy
    program.example_inputs = None
    file = io.BytesIO()
    with quiet():
        torch.export.save(program, file)
    capture = _core.Capture(name, file.getvalue(), lent, list(call.tensors.items()))
    return Archive(capture, {known: weight for known, weight, _, _ in lent.values()}, device)


def _memory_order(weight: Tensor) -> list[int]:
    return sorted(range(weight.dim()), key=weight.stride, reverse=True)


def _is_dense(weight: Tensor) -> bool:
    return weight.detach().permute(_memory_order(weight)).is_contiguous()


def _contiguous_form(weight: Tensor) -> tuple[Tensor, list[int]]:
    """What the runtime borrows, and the permutation of it that is the weight, unless it is."""
    with torch.inference_mode(weight.is_inference()), torch.enable_grad():
        if not _is_dense(weight):
            weight.data = weight.data.contiguous()
        if weight.is_contiguous():
            return weight, []
        order = _memory_order(weight)
        return weight.permute(order), [order.index(dim) for dim in range(weight.dim())]


def _refuse_untying(weights: dict[str, Tensor], traced: Trace) -> None:
    """A weight with gaps or repeats in its memory is made contiguous, which moves it."""
    moved = {
        key: weight
        for key, weight in weights.items()
        if (key in traced.weights or weight.requires_grad) and not _is_dense(weight)
    }
    if not moved:
        return
    # The other end of a tie may be outside the fitted module.
    outside = (("another parameter", o) for o in gc.get_objects() if type(o) is nn.Parameter)
    sharers: dict[int, dict[int, str]] = {}
    for key, tensor in (*traced.weights.items(), *weights.items(), *outside):
        if tensor.layout == torch.strided:
            sharers.setdefault(tensor.untyped_storage().data_ptr(), {}).setdefault(id(tensor), key)
    for key, weight in moved.items():
        for other, name in sharers[weight.untyped_storage().data_ptr()].items():
            if other != id(weight):
                raise CaptureError(
                    f"{key} shares its memory with {name} and has gaps, so a plan would untie "
                    "them. Keep one weight, and take the view in forward, as in weight[:, :8]"
                )


def _layout_of(weight: Tensor) -> Callable[[Fingerprints], object]:
    return lambda _: (weight.requires_grad, weight.dtype, weight.shape, weight.device)


def _memory_of(weight: Tensor) -> Callable[[Fingerprints], object]:
    return lambda _: _place(weight)


def _version_of(weight: Tensor) -> Callable[[Fingerprints], object]:
    return lambda _: weight.is_inference() or weight._version


def _weights_read(traced: Trace) -> dict[str, Tensor]:
    """The caller's own tensors among the program's weights. Literals in the code are not."""
    program = traced.program
    nodes = {node.name: node for node in program.graph.nodes}
    # torch.export holds a detached alias of a tensor that trains and is no module's parameter.
    trainable = {_place(tensor): tensor for tensor in traced.trainable}
    weights = {}
    for spec in program.graph_signature.input_specs:
        users = nodes[spec.arg.name].users if spec.kind in WEIGHT_KINDS else {}
        if spec.target is None or all("lift_fresh" in str(user.target) for user in users):
            continue
        if spec.target in traced.weights:
            weights[spec.target] = traced.weights[spec.target]
        elif isinstance(constant := program.constants[spec.target], Tensor):
            detached = type(constant) is Tensor and _place(constant) in trainable
            weights[spec.target] = trainable[_place(constant)] if detached else constant
    return weights


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _device_of(name: str, weights: Sequence[Tensor], call: Call) -> torch.device:
    devices = {weight.device for weight in weights}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise CaptureError(f"{name} has weights on {listed}, and a plan runs on one device")
    devices = devices or {tensor.device for tensor in call.tensors.values()}
    return max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))


def shape_guard(program: ExportedProgram) -> Callable[[Sequence[int]], bool]:
    """Whether the program holds for these sizes of its inputs' axes, all in one list.

    A saved program has only the ranges of its sizes. Other assumptions, such as that one is even,
    are known to the environment that it was traced in.
    """
    inputs = program.graph_signature.user_inputs
    examples = (node.meta["val"] for node in program.graph.nodes if node.name in inputs)
    sizes = [size for example in examples for size in example.shape]
    free = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if free is None:
        return lambda given: list(given) == sizes
    # Only the text is kept, since the environment holds every tensor of the capture.
    text = free.node.shape_env.produce_guards_expression(sizes, ignore_static=False)
    code = compile(text or "True", "<guards>", "eval")
    return lambda given: bool(
        eval(code, SYMPY_INTERP, {"L": {f"t{i}": size for i, size in enumerate(given)}})
    )
