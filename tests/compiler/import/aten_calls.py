"""Records a function's ATen calls and hands them to the importer, which takes a thousandth of the
time of torch.export."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from import_client import Koila
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Function = Callable[..., Any]  # of tensors

# c10::ScalarType
CODES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}


class NotRecordableError(Exception):
    """The function uses complex numbers or sparse tensors, which no plan holds."""


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


@dataclass
class Recording:
    calls: list[dict[str, Any]] = field(default_factory=list)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)
    constants: list[Tensor] = field(default_factory=list)  # inputs that the function made itself

    @property
    def operators(self) -> set[str]:
        return {call["op"].removeprefix("aten::") for call in self.calls}


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recording = Recording()
        self.held: list[Tensor] = []  # so that no id is used twice
        self.variables: dict[int, int] = {}
        for x in inputs:
            self.declare(x)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import all of it

    def bind(self, x: Any) -> int:
        if isinstance(x, Tensor) and (x.dtype not in CODES or x.layout != torch.strided):
            raise NotRecordableError
        self.variables[id(x)] = len(self.held)
        self.held.append(x)
        return self.variables[id(x)]

    def declare(self, x: Tensor) -> None:
        inputs, variable = self.recording.inputs, self.bind(x)
        name, dtype = f"x{len(inputs)}", CODES[x.dtype]
        inputs.append({"name": name, "variable": variable, "dtype": dtype, "shape": x.shape})

    def encode(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.variables:
                self.declare(value)
                self.recording.constants.append(value.clone())
            return {"variable": self.variables[id(value)]}
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        if isinstance(value, float):
            return {"float": repr(float(value))}
        if isinstance(value, complex) or (isinstance(value, torch.dtype) and value not in CODES):
            raise NotRecordableError
        if isinstance(value, torch.dtype):
            return CODES[value]
        return value if isinstance(value, int | str) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (argument.name for argument in op._schema.arguments)
        named = [*zip(names, args, strict=False), *kwargs.items()]
        arguments = [[name, self.encode(value)] for name, value in named]
        result = op(*args, **kwargs)
        unpacks = isinstance(result, list | tuple)
        results = [self.bind(x) for x in (result if unpacks else [result])]
        self.recording.calls.append(
            {"op": op._schema.name, "arguments": arguments, "results": results, "unpacks": unpacks}
        )
        return result


def record(function: Function, inputs: Sequence[Tensor], decomposed: bool = False) -> Recording:
    """Calls are whole, as torch.export leaves them, or else those that autograd sees."""
    inputs = [x.detach().clone() for x in inputs]
    recorder = Recorder(inputs)
    with contextlib.nullcontext() if decomposed else torch.inference_mode(), recorder:
        outputs = tensors_in(function(*inputs))
    recorder.recording.outputs = {f"y{i}": recorder.encode(y) for i, y in enumerate(outputs)}
    return recorder.recording


@dataclass
class Run:
    inputs: list[Tensor]  # each gets a gradient if it requires one
    output_gradients: dict[int, Tensor]


def replay(
    koila: Koila, recording: Recording, runs: Sequence[Run], chunked: bool = False
) -> list[dict[str, Tensor]]:
    """For each run, "output/y0", "output/y1" and so on, and "grad/x0" and so on."""
    tensors = {}
    for number, run in enumerate(runs):
        named = {f"x{i}": x for i, x in enumerate([*run.inputs, *recording.constants])}
        named |= {f"grad/y{i}": x for i, x in run.output_gradients.items()}
        for name, x in named.items():
            tensors[f"{number}/{name}"] = x.detach().clone(memory_format=torch.contiguous_format)
    save_file(tensors, koila.folder / "inputs.safetensors")
    trained = runs[0].inputs if runs[0].output_gradients else []
    koila.ask(
        folder=koila.folder,
        calls=recording.calls,
        inputs=recording.inputs,
        outputs=recording.outputs,
        grad_inputs=[f"x{i}" for i, x in enumerate(trained) if x.requires_grad],
        runs=len(runs),
        chunked=chunked,
    )
    results: list[dict[str, Tensor]] = [{} for _ in runs]
    for key, x in load_file(koila.folder / "results.safetensors").items():
        number_text, name = key.split("/", 1)
        results[int(number_text)][name] = x
    return results
