"""Models of one node, and their comparison with onnxruntime."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from import_client import Koila, Step
from onnx import helper, numpy_helper

OPSETS = {"": 21, "com.microsoft": 1, "ai.onnx.ml": 3}


@dataclass
class Fed:
    """An input of the model. Any other array is a weight, and None is an absent operand."""

    array: Any
    dims: tuple[str | None, ...] = ("batch",)  # names for its first axes


def normal(*shape: int) -> Any:
    return np.random.randn(*shape).astype(np.float32)


def integers(dtype: Any, *shape: int, low: int | None = None, high: int | None = None) -> Any:
    low = np.iinfo(dtype).min if low is None else low
    return np.random.randint(low, high or np.iinfo(dtype).max + 1, shape, dtype)


def one_node(
    name: str, operands: list[Any], outputs: str = "y", version: int = 21, **attributes: Any
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """`outputs` are names with spaces between them, of which _ is an absent one."""
    domain, _, op = name.rpartition("::")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    results = [each.strip("_") for each in outputs.split()]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], op, [], [onnx.ValueInfoProto(name=y) for y in results if y])
    feeds = {}
    for each, x in zip(names, operands, strict=True):
        if isinstance(x, Fed):
            dims = x.dims + (None,) * x.array.ndim
            shape = [dim or size for dim, size in zip(dims, x.array.shape, strict=False)]
            code = helper.np_dtype_to_tensor_dtype(x.array.dtype)
            graph.input.append(helper.make_tensor_value_info(each, code, shape))
            feeds[each] = x.array
        elif x is not None:
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), each))
    opsets = [helper.make_opsetid(*each) for each in (OPSETS | {"": version}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def run(koila: Koila, model: onnx.ModelProto, feeds: dict[str, Any], **options: Any) -> Step:
    onnx.save(model, koila.folder / "model.onnx")
    inputs = {name: torch.from_numpy(x) for name, x in feeds.items()}
    return koila.run(koila.folder / "model.onnx", inputs, **{"inference": True} | options)


def check(
    koila: Koila, model: onnx.ModelProto, feeds: dict[str, Any], atol: float = 2e-5, **options: Any
) -> Step:
    """In chunks of two samples. Integers may differ by the whole part of `atol`."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.intra_op_num_threads = 1
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, feeds)
    step = run(koila, model, feeds, **{"chunk": 2} | options)
    for output, value in zip(model.graph.output, wanted, strict=True):
        rtol = 1e-4 if value.dtype.kind == "f" else 0
        got = step.tensors[f"output/{output.name}"]
        torch.testing.assert_close(
            got, torch.from_numpy(value), rtol=rtol, atol=atol, equal_nan=True
        )
    return step


def agrees(koila: Koila, *node: Any, atol: float = 2e-5, **attributes: Any) -> Step:
    return check(koila, *one_node(*node, **attributes), atol)
