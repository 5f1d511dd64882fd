"""ONNX's node tests again, with operands that are constant and sizes that are free.

Each operator is tried on its case with the most inputs. KOILA_ALL_OPERATORS=1 tries all the cases.
"""

import copy
import os
import random

import onnx
import pytest
from import_client import RefusalError
from test_onnx_backend import CASES, MANIFEST, compare, read, to_torch


def chosen_cases():
    refused = {line.split(":")[0] for line in MANIFEST.read_text().splitlines()}
    chosen = {}
    for case in sorted(CASES.iterdir()):
        if case.name in refused or "training" in case.name or "expanded" in case.name:
            continue
        model = onnx.load(case / "model.onnx")
        key = case.name if os.environ.get("KOILA_ALL_OPERATORS") else model.graph.node[-1].op_type
        if key not in chosen or len(model.graph.input) > len(chosen[key][1].graph.input):
            chosen[key] = case, model
    return chosen.values()


def with_constants(model, tensors, chance, generator):
    """The model with some inputs made weights, and some sizes of the others free."""
    model, inputs = copy.deepcopy(model), {}
    for x, tensor in zip(model.graph.input, tensors, strict=True):
        tensor.name = x.name
        if generator.random() < chance:
            model.graph.initializer.append(tensor)
            continue
        inputs[x.name] = to_torch(tensor)
        for dim in x.type.tensor_type.shape.dim:
            # A free size of 1 does not broadcast.
            if dim.dim_value > 1 and generator.random() < 0.5:
                dim.dim_param = ""
    return model, inputs


def test_constant_operands_and_free_sizes(koila_in_memory):
    path = koila_in_memory.folder / "model.onnx"
    wrong, refused = [], []
    cases = chosen_cases()
    for case, original in cases:
        graph, generator = original.graph, random.Random(case.name)
        tensors = read(case, "input", len(graph.input))
        wanted = zip(graph.output, read(case, "output", len(graph.output)), strict=True)
        expected = {y.name: to_torch(tensor) for y, tensor in wanted}
        for chance in 1, 0.4:
            model, inputs = with_constants(original, tensors, chance, generator)
            onnx.save(model, path)
            try:
                compare(case, koila_in_memory.run(path, inputs, inference=True), expected)
            except RefusalError as refusal:
                # A setting that is still an input, or a free size, may be refused.
                (wrong if chance == 1 else refused).append(f"{case.name}: {refusal}")
            except AssertionError as error:
                wrong.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
    assert len(refused) < len(cases) / 5, "\n".join(refused)
