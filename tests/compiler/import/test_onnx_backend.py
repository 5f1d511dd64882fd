"""ONNX's own node tests, which come with the onnx package.

Each gives the right result, whole and split along every axis of every input, unless
onnx_refused.txt lists it: then it must be refused. KOILA_UPDATE=1 writes that file anew. Where the
operators' rules allow a split, the step must really run in chunks.
"""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from import_client import RefusalError
from onnx import TensorProto, numpy_helper

CASES = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
MANIFEST = Path(__file__).with_name("onnx_refused.txt")
# The types that the kernels lack go in and come out as wider ones.
CARRIERS = {
    np.int32: "UINT16",
    np.int64: "UINT32 UINT64",
    np.uint8: "UINT4 UINT2",
    np.int8: "INT4 INT2",
    np.float32: "FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0 FLOAT4E2M1",
    None: "FLOAT DOUBLE FLOAT16 BFLOAT16 INT64 INT32 INT16 INT8 UINT8 BOOL",
}
TYPES = {getattr(TensorProto, x): carrier for carrier, xs in CARRIERS.items() for x in xs.split()}
# What these expect comes from NumPy's random numbers, so only their shapes and types are compared.
RANDOM = re.compile(r"test_bernoulli|test_training_dropout(_default)?(_mask)?$")


def read(case, kind, count):
    folder = case / "test_data_set_0"
    return [onnx.load_tensor(folder / f"{kind}_{i}.pb") for i in range(count)]


def to_torch(proto):
    array = numpy_helper.to_array(proto)
    if proto.data_type == TensorProto.BFLOAT16:
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.astype(TYPES[proto.data_type] or array.dtype))


def compare(case, step, expected):
    for name, wanted in expected.items():
        got = step.tensors[f"output/{name}"]
        if RANDOM.match(case.name):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        elif wanted.is_floating_point():
            rtol, atol = (1e-3, 2e-5) if wanted.element_size() > 2 else (2e-2, 2e-3)
            torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)
        else:
            torch.testing.assert_close(got, wanted)


def store(model, protos, names):
    for name in names:
        model.graph.initializer.append(protos.pop(name))
        model.graph.initializer[-1].name = name


def sizes_among(protos):
    return [name for name, x in protos.items() if x.data_type == TensorProto.INT64]


def run_whole(koila, model, protos, mode):
    """Inputs that must be known to compile, such as axes, become initializers."""
    path = koila.folder / "model.onnx"
    while True:
        onnx.save(model, path)
        inputs = {name: to_torch(proto) for name, proto in protos.items()}
        try:
            return path, inputs, koila.run(path, inputs, **mode)
        except RefusalError as refusal:
            needed = re.search(r"depends on the values in '(\w+)'", str(refusal))
            if needed and needed[1] in protos:
                store(model, protos, [needed[1]])
            elif "depends on the data" in str(refusal) and sizes_among(protos):
                store(model, protos, sizes_among(protos))
            else:
                raise


def check(koila, case, splits):
    """Returns the reason if the case is refused. Adds to `splits` whether each axis was split."""
    model = onnx.load(case / "model.onnx")
    graph = model.graph
    if any(x.type.tensor_type.elem_type not in TYPES for x in [*graph.input, *graph.output]):
        with pytest.raises(RefusalError):
            koila.run(case / "model.onnx", {}, inference=True)
        return "an input or output is of another type"
    given = zip(graph.input, read(case, "input", len(graph.input)), strict=True)
    wanted = zip(graph.output, read(case, "output", len(graph.output)), strict=True)
    expected = {x.name: to_torch(proto) for x, proto in wanted}
    training = {"forward": True, "grad_inputs": [x.name for x in graph.input[:1]]}
    mode = training if "training" in case.name else {"inference": True}
    protos = {x.name: proto for x, proto in given}
    try:
        path, inputs, step = run_whole(koila, model, protos, mode)
        # Sizes that the plan reads take other code than those in the file, so both are checked.
        if any("depend on the data" in note for note in step.notes) and sizes_among(protos):
            compare(case, step, expected)
            store(model, protos, sizes_among(protos))
            path, inputs, step = run_whole(koila, model, protos, mode)
    except RefusalError as refusal:
        return str(refusal).split(".onnx: ")[-1]
    compare(case, step, expected)
    for split, x in inputs.items():
        for axis in (axis for axis, size in enumerate(x.shape) if size > 1):
            axes = [f"{name}={axis if name == split else 'none'}" for name in inputs]
            step = koila.run(path, inputs, batch_axes=axes, chunk=(x.shape[axis] + 1) // 2, **mode)
            compare(case, step, expected)
            assert step.chunks > 1 or not step.splittable, f"axis {axis} of {split} was not split"
            splits.append(step.chunks > 1)
    return None


def test_node_cases(koila_in_memory):
    refused, wrong, splits = {}, [], []
    cases = sorted(CASES.glob(os.environ.get("KOILA_CASES", "*")))
    for case in cases:
        try:
            if reason := check(koila_in_memory, case, splits):
                refused[case.name] = reason
        except (AssertionError, RefusalError, pytest.fail.Exception) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    if os.environ.get("KOILA_UPDATE"):
        MANIFEST.write_text("".join(f"{name}: {why[:150]}\n" for name, why in refused.items()))
    print(f"{len(cases) - len(refused) - len(wrong)} pass, {len(refused)} are refused")
    print(f"{sum(splits)} of their {len(splits)} axes were split")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
    assert "KOILA_CASES" in os.environ or len(cases) - len(refused) >= 1200
    listed = {line.split(":")[0] for line in MANIFEST.read_text().splitlines()}
    assert set(refused) == listed & {case.name for case in cases}
