"""The ways to save a module, and the comparison of Koila's step with PyTorch's."""

import copy
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from import_client import Koila, Step

Inputs = dict[str, torch.Tensor]


def save(
    module: torch.nn.Module,
    inputs: Inputs,
    way: str,
    folder: Path,
    free_axes: int = 1,
    opset: int | None = None,
) -> Path:
    """`forward` returns a dictionary of tensors. The first axes of every input are free.

    Of the ways to ONNX, "onnx" and "folded" are the legacy exporter without and with its constant
    folding, and "dynamo" and "optimised" the default one without and with its optimiser.
    """
    original, module = module, copy.deepcopy(module)
    arguments = tuple(x.clone() for x in inputs.values())
    free = tuple(dict.fromkeys(range(free_axes), torch.export.Dim.AUTO) for _ in arguments)
    path = folder / f"model.{way}"
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        if way == "trace":
            traced = torch.jit.trace(module, arguments, check_trace=False, strict=False)
            traced.load_state_dict(original.state_dict(), strict=False)  # tracing ran a step
            traced.save(path)
        elif way == "script":
            torch.jit.script(module).save(path)
        elif way in ("pt2", "core"):
            program = torch.export.export(module, arguments, dynamic_shapes=free)
            torch.export.save(program if way == "pt2" else program.run_decompositions(), path)
        else:
            outputs = list(copy.deepcopy(module)(*copy.deepcopy(arguments)))
            mode = torch.onnx.TrainingMode
            legacy = {
                "dynamo": False,
                "do_constant_folding": way == "folded",
                "training": mode.TRAINING if module.training else mode.EVAL,
                "dynamic_axes": {
                    name: dict(enumerate(["batch", "length"][:free_axes])) for name in inputs
                },
            }
            dynamo = {"dynamic_shapes": free, "optimize": way == "optimised", "verbose": False}
            options: dict[str, Any] = legacy if way in ("onnx", "folded") else dynamo
            options["opset_version"] = opset
            torch.onnx.export(
                module, arguments, path, input_names=list(inputs), output_names=outputs, **options
            )
    return path


def assert_near(
    name: str, got: torch.Tensor, wanted: torch.Tensor, scale: float = 0, tolerance: float = 5e-4
) -> None:
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
    error = float((got.double() - wanted.double()).norm())
    assert error <= tolerance * max(float(wanted.double().norm()), scale) + 1e-9, (
        f"{name} is off by {error}"
    )


def check_step(
    koila: Koila,
    path: Path,
    module: torch.nn.Module,
    inputs: Inputs,
    gradient_tolerance: float = 5e-4,
    **options: Any,
) -> Step:
    """Every output, gradient and state must be PyTorch's. The output "loss" is what trains."""
    module = copy.deepcopy(module)
    leaves: Inputs = dict(module.named_parameters())
    leaves |= {
        name: inputs[name].clone().requires_grad_() for name in options.get("grad_inputs", [])
    }
    outputs = module(**{name: leaves.get(name, x).clone() for name, x in inputs.items()})
    loss = outputs.pop("loss")
    loss.backward()
    step = koila.run(path, inputs, outputs=list(outputs), **options)
    for name, wanted in outputs.items():
        assert_near(name, step.tensors[f"output/{name}"], wanted.detach())
    assert_near("loss", step.tensors["loss"], loss.detach(), scale=1)

    # The legacy ONNX exporter saves the state that its own run of the module left.
    for name, buffer in module.named_buffers() if path.suffix != ".onnx" else []:
        if buffer.is_floating_point() and f"state/{name}" in step.tensors:
            assert_near(name, step.tensors[f"state/{name}"], buffer.detach(), scale=1e-3)

    # A tied weight goes by any one of its names.
    names = {leaf: [name] for name, leaf in leaves.items()}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    gradients = [(leaf.grad, each) for leaf, each in names.items() if leaf.grad is not None]
    largest = max(float(gradient.norm()) for gradient, _ in gradients)
    for gradient, each in gradients:
        found = [step.tensors[key] for name in each if (key := f"grad/{name}") in step.tensors]
        assert_near(
            f"grad/{each[0]}",
            found[0] if found else gradient * 0,
            gradient,
            1e-2 * largest,
            gradient_tolerance,
        )
    return step
