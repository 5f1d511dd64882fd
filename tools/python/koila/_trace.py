"""Runs a call under torch.export, and leaves the module as it was."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils.checkpoint import CheckpointFunction

from koila import _hazards
from koila._assumptions import Assumptions, Outsider, Reads
from koila._autocast import spell_out_casts
from koila._calls import Call, Model
from koila._errors import CaptureError
from koila._onlooker import Onlooker
from koila._places import place_of_error, place_of_function
from koila._reach import Reach
from koila._results import Results, choose_results
from koila._trees import constants_in, join

FreeAxes = Mapping[str, Set[int]]


@dataclass
class Trace:
    program: ExportedProgram
    results: Results
    weights: dict[str, Tensor]  # the parameters and buffers, by their names in the program
    trainable: list[Tensor]  # other tensors that were read, and require a gradient
    assumptions: Assumptions
    assignments: list[_hazards.Assignment]
    hooked: str  # the inner modules that have forward hooks


class Flat(nn.Module):
    """From tensors to named tensors, which is all that torch.export is asked to understand."""

    def __init__(self, modules: Mapping[str, nn.Module], body: Any) -> None:
        super().__init__()
        for name, module in modules.items():
            self.add_module(name, module)
        self.body = body

    def forward(self, *tensors: Tensor) -> Any:
        return self.body(tensors)


def trace(model: Model, call: Call, free: FreeAxes) -> Trace:
    modules = {"model": model.module}
    if isinstance(model.loss, nn.Module):
        modules["criterion"] = model.loss
    while True:
        try:
            return _trace_with(modules, model, call, free)
        except Outsider as outsider:
            modules[f"{type(outsider.module).__name__}_{len(modules)}"] = outsider.module


def _trace_with(modules: dict[str, nn.Module], model: Model, call: Call, free: FreeAxes) -> Trace:
    chosen: list[Results] = []
    assignments: list[_hazards.Assignment] = []

    def body(tensors: tuple[Tensor, ...]) -> dict[str, Tensor]:
        inputs = dict(zip(call.tensors, tensors, strict=True))
        before = _hazards.weights_of(flat)
        arguments = join(call.arguments, inputs)
        _reach_given(reads.reach, flat, model, call, arguments)
        with (
            reads.reach.snapshot.refusing_changes(),
            _hazards.noting_assignments() as places,
            onlooker,
            reads.recording(),
        ):
            returned = model.run(call, arguments)
        for name, tensor in inputs.items():
            if tensor._version > 0:
                raise CaptureError(
                    f"forward changes its argument '{name}' in place, which a plan does not do\n"
                    f"{place_of_function(type(model.module).forward)}\nWork on a clone() of it"
                )
        assignments[:] = _hazards.assigned_attributes(reads)
        results, outputs = choose_results(returned, model)
        _hazards.refuse_custom_gradients(outputs.values())
        _hazards.keep_assigned_buffers(before, flat, outputs, places)
        chosen.append(results)
        return outputs

    flat = Flat(modules, body)
    reads = Reads(flat)
    onlooker = Onlooker(reads.reach.snapshot.refuse_draws)
    weights = _plain_weights(flat)
    # A plan takes inputs from the host to where its weights are.
    home = next((each.device for each in weights.values() if not each.is_cpu), None)
    with torch.inference_mode(False), torch.set_grad_enabled(call.grad), _restoring(flat):
        # Fresh tensors, since torch.export takes one that is passed twice for one input.
        examples = tuple(
            torch.empty(
                each.shape, dtype=each.dtype, device=home if home and each.is_cpu else each.device
            ).requires_grad_(call.grad and each.requires_grad)
            for each in call.tensors.values()
        )
        axes = tuple(dict.fromkeys(free.get(name, ()), Dim.AUTO) for name in call.tensors)
        program = _export(flat, examples, axes, model)
        with quiet():
            spell_out_casts(program.graph_module)
    results = chosen[-1]
    hooked = _hazards.inner_hooks(reads, model.module, _hazards.BACKWARD_HOOKS)
    if hooked and results.differentiable:
        raise CaptureError(
            f"the backward hooks of {hooked} would never run, since a plan has its own backward "
            "pass. Remove them, hook the parameters instead, or fit only the submodules around them"
        )
    hooked = _hazards.inner_hooks(reads, model.module, _hazards.FORWARD_HOOKS)
    trainable = list(onlooker.trainable.values())
    return Trace(program, results, weights, trainable, Assumptions(reads), assignments, hooked)


def _reach_given(
    reach: Reach, flat: Flat, model: Model, call: Call, arguments: Mapping[str, object]
) -> None:
    """All that forward gets other than by reading an attribute of a module."""
    reach.attribute("model", model.module, "forward")
    fitted: list[Any] = [each for each in flat.modules() if hasattr(type(each), "_koila")]
    for each in (model, *(inner._koila.model for inner in fitted)):
        reach.constant("loss", each.loss)
    for name, value in arguments.items():
        reach.argument(f"its argument '{name}'", value)
    for value in filter(callable, constants_in(call.arguments)):
        reach.constant("a callable argument", value)


def _plain_weights(module: nn.Module) -> dict[str, Tensor]:
    weights = _hazards.weights_of(module)
    for name, weight in weights.items():
        if nn.parameter.is_lazy(weight):
            raise CaptureError(f"{name} is lazy. Give it a shape by one call of model.original")
        if type(weight) not in (Tensor, nn.Parameter) or weight.layout != torch.strided:
            raise CaptureError(f"{name} is not a plain dense tensor, which a plan needs")
    return weights


def _export(
    flat: Flat, examples: tuple[Tensor, ...], axes: tuple[Any, ...], model: Model
) -> ExportedProgram:
    try:
        with _plain_torch(), quiet():
            shapes = (axes,) if axes else None
            return torch.export.export(flat, examples, dynamic_shapes=shapes, strict=False)
    except CaptureError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        way_out = "If model.original runs this call, fit only the submodules around that line"
        if "DataDependent" in cause or "numpy()" in cause:
            cause = "Python needs the value of a tensor here, and a plan is made before it is known"
            way_out = (
                "Use torch.where in place of a branch, move the line out of forward, or fit only "
                "the submodules around it"
            )
        place = place_of_error(error)
        raise CaptureError(f"cannot capture {model.name}: {cause}\n{place}\n{way_out}") from error


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Turns off fused inference layers, and reentrant checkpoints, which hide their gradients."""

    def run_directly(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        wanted = any(isinstance(each, Tensor) and each.requires_grad for each in args)
        with contextlib.nullcontext() if wanted else torch.no_grad():
            return function(*args)

    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    type.__setattr__(CheckpointFunction, "apply", staticmethod(run_directly))
    try:
        yield
    finally:
        type.__delattr__(CheckpointFunction, "apply")
        torch.backends.mha.set_fastpath_enabled(fast_path)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """torch.export's own advice is about a program that the user never sees."""
    logger = logging.getLogger("torch")
    levels = {each: each.level for each in (logger, *map(logger.getChild, ("_export", "fx")))}
    with warnings.catch_warnings(), contextlib.redirect_stderr(None):
        warnings.simplefilter("ignore")
        for each in levels:
            each.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            for each, level in levels.items():
                each.setLevel(level)


@contextlib.contextmanager
def _restoring(root: nn.Module) -> Iterator[None]:
    """torch.export leaves copies of lists behind, and a forward may leave tensors with no data."""
    states = {path: (vars(module), dict(vars(module))) for path, module in root.named_modules()}
    containers = [
        (f"{path}.{name}", value, value.copy())
        for path, (_, state) in states.items()
        for name, value in state.items()
        if isinstance(value, list) or type(value).__name__ in ("dict", "OrderedDict")
    ]
    changed = []
    try:
        yield
    finally:
        for state, before in states.values():
            state.clear()
            state.update(before)
        for label, container, items in containers:
            if len(container) != len(items) and "hook" not in label:
                changed.append(label)
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(items)
    if changed:
        raise CaptureError(f"forward changes {changed[0]}, which a plan cannot do. Do it outside")
