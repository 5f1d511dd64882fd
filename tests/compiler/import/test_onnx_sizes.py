"""ONNX's operators where a size is 0, long or free."""

import numpy as np
import onnx.parser
import pytest
import torch
from import_client import RefusalError
from onnx_nodes import Fed, agrees, check, normal, one_node, run
from safetensors.numpy import save_file

DECODER = """<ir_version: 9, opset_import: ["": 20]>
step (float[batch, 1, 4] x, float[batch, past, 4] cache)
  => (float[] y, float[] keys, int64[] seen) {
  keys = Concat<axis = 1>(cache, x)
  columns = Transpose<perm = [0, 2, 1]>(keys)
  scores = MatMul(x, columns)
  shares = Softmax(scores)
  y = MatMul(shares, keys)
  length = Shape<start = 1, end = 2>(cache)
  one = Constant<value_int = 1>()
  seen = Min(length, one)
}"""


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def example(koila, feeds):
    save_file(feeds, koila.folder / "example.safetensors")
    return koila.folder / "example.safetensors"


@pytest.mark.parametrize(("planned", "given"), [(3, 0), (0, 0), (0, 3)])
def test_a_cache_may_be_empty(koila, planned, given):
    model = onnx.parser.parse_model(DECODER)
    for output in model.graph.output:
        output.ClearField("type")
    first, second = ({"x": normal(5, 1, 4), "cache": normal(5, n, 4)} for n in (planned, given))
    assert check(koila, model, second, example=example(koila, first)).chunks > 1


def test_any_part_of_a_concatenation_may_be_empty(koila):
    def joined(count):
        return one_node(
            "Concat", [Fed(normal(5, 2)), Fed(normal(5, count), ("batch", "more"))], axis=1
        )

    check(koila, *joined(0), example=example(koila, joined(3)[1]))


def test_an_axis_that_is_empty_in_the_example_may_be(koila):
    x = Fed(normal(5, 0, 4), ("batch", "items"))
    agrees(koila, "ReduceSum", [x, np.array([1])])
    agrees(koila, "ReduceMax", [x, np.array([1])])
    agrees(koila, "MatMul", [x, normal(4, 3)])
    agrees(koila, "Softmax", [x], axis=1)
    agrees(koila, "LayerNormalization", [x, normal(4)])
    agrees(koila, "CumSum", [x, np.array(1)])


def lstm(length, batch, state):
    x = Fed(normal(length, batch, 4), ("length", "batch"))
    operands = [x, normal(2, 24, 4), normal(2, 24, 6), None, None, state, state]
    return one_node("LSTM", operands, "y h c", hidden_size=6, direction="bidirectional")


@pytest.mark.parametrize("state", [np.ones, np.random.random])
def test_a_constant_first_state_fixes_the_batch(koila, state):
    check(koila, *lstm(7, 1, state((2, 1, 6)).astype(np.float32)))


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 7), (2, 2, 6), (2, 3, 6, 1)])
def test_a_first_state_of_another_shape_is_refused(koila, shape):
    with pytest.raises(RefusalError):
        run(koila, *lstm(7, 3, normal(*shape)))


@pytest.mark.parametrize(
    ("length", "name"),
    [(20, None), (1024, None), (1031, None), (2062, None), (70, "n"), (9001, "n")],
)
@pytest.mark.parametrize("inverse", [0, 1])
def test_fourier_transforms_of_any_length(koila, length, name, inverse):
    x = normal(3, length, 2)
    model, feeds = one_node("DFT", [Fed(x, ("batch", name))], inverse=inverse)
    step = run(
        koila,
        model,
        feeds,
        chunk=2,
        example=example(koila, {"x0": x[:, : 3000 if name else None].copy()}),
    )
    wanted = (np.fft.ifft if inverse else np.fft.fft)(x.astype(float).view(complex), axis=1).view(
        float
    )
    np.testing.assert_allclose(step.tensors["output/y"], wanted, atol=2e-6 * abs(wanted).max())
    assert step.chunks > 1


@pytest.mark.parametrize("size", [20, 1024])
def test_spectrograms_and_their_gradients(koila, size):
    x = torch.from_numpy(normal(3, 3 * size + 7)).requires_grad_()
    window = torch.hann_window(size)
    operands = [Fed(x.detach().numpy(), ("batch", "samples")), np.array(size // 4), window.numpy()]
    model, feeds = one_node("STFT", operands, "parts")
    model.graph.node.append(onnx.helper.make_node("ReduceL2", ["parts"], ["loss"], keepdims=0))
    model.graph.output.add().name = "loss"
    step = run(koila, model, feeds, inference=False, grad_inputs=["x0"], outputs=["parts"], chunk=2)
    wanted = torch.view_as_real(
        x.stft(size, size // 4, window=window, center=False, return_complex=True).mT
    )
    wanted.norm().backward()
    torch.testing.assert_close(step.tensors["output/parts"], wanted, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(step.tensors["grad/x0"], x.grad, atol=1e-5, rtol=1e-4)
