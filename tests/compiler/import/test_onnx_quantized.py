"""Quantised operators, and the element types that the kernels lack."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from import_client import RefusalError
from onnx import TensorProto, helper
from onnx_nodes import Fed, agrees, integers, normal, one_node, run

MS = "com.microsoft::"
F = np.float32
SMALL_FLOATS = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float4_e2m1fn"


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def narrow_weights(*shape):
    """Without VNNI, onnxruntime's sums of pairs saturate unless weights have 7 bits."""
    return integers(np.int8, *shape, low=-64, high=64)


def scales(*shape):
    return np.random.uniform(0.01, 0.02, shape).astype(F)


def quantized(*shape):
    return [Fed(integers(np.uint8, *shape)), F(0.031), np.uint8(120)]


def output(koila, *node, **attributes):
    return run(koila, *one_node(*node, **attributes)).tensors["output/y"].numpy()


@pytest.mark.parametrize("terms", [258, 259, 1500, 9000])
@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_integer_products_are_exact_beyond_float32(koila, terms, kind):
    a = integers(np.uint8, 5, terms, low=250)
    b = integers(kind, terms, 3, low=np.iinfo(kind).max - 5)
    got = output(koila, "MatMulInteger", [Fed(a), b, np.uint8(0), np.zeros(3, kind)])
    np.testing.assert_array_equal(got, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_integer_products_are_exact_in_any_precision(koila, precision):
    a, b = integers(np.uint8, 5, 2, 64, low=200), integers(np.uint8, 64, 3, low=200)
    step = run(koila, *one_node("MatMulInteger", [Fed(a), b]), precision=precision)
    np.testing.assert_array_equal(step.tensors["output/y"], a.astype(np.int64) @ b)


def test_integer_convolutions_are_exact_beyond_float32(koila):
    x, w = integers(np.uint8, 3, 64, 5, 5, low=250), integers(np.uint8, 4, 64, 3, 3, low=250)
    agrees(koila, "ConvInteger", [Fed(x), w, np.uint8(1), np.uint8(2)], pads=[1, 0, 1, 1], atol=0)


@pytest.mark.parametrize("size", [1, 0])
def test_a_dynamic_range_is_the_whole_batchs(koila, size):
    x = normal(7, 6) * np.arange(1, 8, dtype=F)[:, None] * size
    assert agrees(koila, "DynamicQuantizeLinear", [Fed(x)], "y scale zero").chunks > 1
    weight = [narrow_weights(6, 4), scales(4), narrow_weights(4), normal(4)]
    assert agrees(koila, MS + "DynamicQuantizeMatMul", [Fed(x), *weight]).chunks > 1


def test_products_to_float(koila):
    a, scale, zero = quantized(5, 2, 6)
    operands = [a, narrow_weights(6, 4), scale, scales(4), zero, narrow_weights(4), normal(4)]
    agrees(koila, MS + "MatMulIntegerToFloat", operands)
    square = [quantized(4, 6)[0], narrow_weights(6, 4)]
    agrees(koila, MS + "MatMulIntegerToFloat", [*square, scales(4), scale])
    gemm = [*quantized(5, 6), narrow_weights(4, 6), scales(4), np.zeros(4, np.int8)]
    gemm.append(integers(np.int32, 4, low=-999, high=999))
    agrees(koila, MS + "QGemm", gemm, transB=1, alpha=0.5)
    agrees(koila, MS + "QGemm", [*gemm, F(0.07), np.uint8(99)], transB=1)


def test_qlinear_products(koila):
    weight = [narrow_weights(4, 3, 3), scales(4), np.zeros(4, np.int8)]
    bias = integers(np.int32, 4, low=-999, high=999)
    result = [F(0.09), np.uint8(99)]
    agrees(
        koila, "QLinearConv", [*quantized(5, 6, 9), *weight, *result, bias], group=2, pads=[1, 1]
    )
    weight[0] = narrow_weights(6, 4)
    agrees(koila, "QLinearMatMul", [*quantized(5, 2, 6), *weight, *result])


def test_qlinear_layers(koila):
    result = [F(0.047), np.uint8(99)]
    fraction = [F(1 / 256), np.uint8(0)]
    x, other = quantized(5, 4, 6), quantized(5, 4, 6)
    agrees(koila, MS + "QLinearAdd", x + other + result)
    agrees(koila, MS + "QLinearMul", x + other + result)
    agrees(koila, MS + "QLinearConcat", result + x + other, axis=1)
    agrees(koila, MS + "QLinearWhere", [Fed(normal(5, 4, 6) > 0), *x, *other, *result])
    agrees(koila, MS + "QLinearLeakyRelu", x + result, alpha=0.2)
    agrees(koila, MS + "QLinearSigmoid", x + fraction)
    agrees(koila, MS + "QLinearSoftmax", x + fraction, axis=1, opset=13)
    agrees(koila, MS + "QLinearAveragePool", x + result, kernel_shape=[3], strides=[2])
    agrees(koila, MS + "QLinearGlobalAveragePool", x + result, channels_last=1)


def test_quantized_transformer_layers(koila):
    x, scale, zero = quantized(5, 3, 8)
    lengths = Fed(integers(np.int32, 5, low=1, high=4))
    operands = [x, narrow_weights(8, 24), normal(24), scale, scales(24), lengths, zero]
    agrees(koila, MS + "QAttention", [*operands, np.zeros(24, np.int8)], num_heads=2, atol=1e-4)
    ids = [Fed(integers(np.int32, 5, 3, low=0, high=2)) for _ in range(2)]
    tables = [integers(np.uint8, *shape) for shape in [(9, 8), (4, 8), (2, 8), (8,), (8,)]]
    parameters = [*scales(5), *integers(np.uint8, 5)]
    agrees(koila, MS + "QEmbedLayerNormalization", [*ids, *tables, None, *parameters], "y lengths")


def test_a_dynamically_quantized_lstm(koila):
    weights = [narrow_weights(2, 4, 12), narrow_weights(2, 3, 12), normal(2, 24)]
    parameters = [scales(2, 12), np.zeros((2, 12), np.int8)] * 2
    operands = [Fed(normal(5, 3, 4), ("length", "batch")), *weights, *[None] * 4, *parameters]
    settings = {"hidden_size": 3, "direction": "bidirectional"}
    step = agrees(koila, MS + "DynamicQuantizeLSTM", operands, "y h c", **settings)
    assert not any("tie these sizes" in note for note in step.notes)


def test_what_comes_before_rounding_cannot_train(koila):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
        g (float[batch, 2] x) => (float loss)
        <float[2] early = {1, 2}, float[2] late = {3, 4}, float step = {0.5}> {
          h = Mul(x, early)
          q = QuantizeLinear(h, step)
          d = DequantizeLinear(q, step)
          y = Mul(d, late)
          loss = ReduceSum<keepdims = 0>(y)
        }""")
    feeds = {"x": np.array([[0.4, 0.4], [1.1, 1.1]], F)}
    with pytest.raises(RefusalError, match="no gradient gets back"):
        run(koila, model, feeds, inference=False)
    step = run(koila, model, feeds, inference=False, train=["late"])
    assert step.tensors["grad/late"].tolist() == [0.5 + 1, 1 + 2]


@pytest.mark.parametrize(
    ("bits", "zero"), [(4, None), (4, "packed"), (4, "real"), (8, "packed"), (2, None)]
)
def test_products_with_weights_of_a_few_bits(koila, bits, zero):
    zeros = {"packed": integers(np.uint8, 5, (3 * bits + 7) // 8), "real": normal(15)}
    codes = integers(np.uint8, 5, 3, 2 * bits)
    operands = [Fed(normal(3, 2, 40)), codes, scales(15), zeros.get(zero), None, normal(5)]
    agrees(koila, MS + "MatMulNBits", operands, K=40, N=5, bits=bits, block_size=16, atol=1e-4)


@pytest.mark.parametrize("levels", [0, 1])
def test_products_with_bitsandbytes_weights(koila, levels):
    operands = [Fed(normal(3, 9)), integers(np.uint8, 23), normal(3)]
    agrees(koila, MS + "MatMulBnb4", operands, K=9, N=5, block_size=16, quant_type=levels)


def test_embeddings_of_four_bits(koila):
    ids = Fed(integers(np.int64, 5, 2, low=-6, high=6))
    codes, zeros = (narrow_weights(6, n).astype(ml_dtypes.int4) for n in (48, 3))
    name = MS + "GatherBlockQuantized"
    agrees(koila, name, [codes, ids, scales(6, 3), zeros], block_size=16)
    agrees(koila, name, [integers(np.uint8, 6, 24), ids, scales(6, 3)], block_size=16)


@pytest.mark.parametrize(("name", "bits"), [("int4", 4), ("uint2", 2), ("float8_e4m3fn", 8)])
def test_weights_stay_packed(koila, name, bits):
    weight = (normal(256, 256) * 2).astype(getattr(ml_dtypes, name))
    scale = scales(8, 256)
    model, _ = one_node("DequantizeLinear", [weight, scale], "w", 25, axis=0, block_size=32)
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 256]))
    model.graph.node.append(helper.make_node("MatMul", ["x", "w"], ["y"]))
    model.graph.output[0].name = "y"
    x = normal(3, 256)
    step = run(koila, model, {"x": x})
    wanted = x @ (weight.astype(F) * scale.repeat(32, 0))
    np.testing.assert_allclose(step.tensors["output/y"], wanted, atol=1e-5)
    assert step.held_bytes == 256 * 256 * bits // 8 + scale.nbytes + 2 * x.nbytes


@pytest.mark.parametrize("name", [*SMALL_FLOATS.split(), "float8_e8m0fnu"])
def test_every_small_float_decodes(koila, name):
    values = np.arange(16 if "float4" in name else 256, dtype=np.uint8).view(
        getattr(ml_dtypes, name)
    )
    got = output(koila, "Cast", [values], "y", 25, to=TensorProto.FLOAT)
    np.testing.assert_array_equal(got, values.astype(F))


@pytest.mark.parametrize("name", SMALL_FLOATS.split())
def test_small_floats_round_to_even_at_every_tie(koila, name):
    kind = np.dtype(getattr(ml_dtypes, name))
    values = np.arange(16 if "float4" in name else 256, dtype=np.uint8).view(kind).astype(F)
    values = np.unique(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate(
        [values, values * 1.2, ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2)]
    )
    code = helper.np_dtype_to_tensor_dtype(kind)
    got = output(koila, "Cast", [Fed(x)], "y", 25, to=code, saturate=0)
    np.testing.assert_array_equal(got, x.astype(kind).astype(F))


@pytest.mark.parametrize("kind", [np.uint16, np.uint32, np.uint64])
def test_unsigned_arithmetic_uses_every_bit(koila, kind):
    top = np.iinfo(kind).max
    edges = np.array([1, 2, 3, 7, top // 2, top // 2 + 1, top // 2 + 2, top - 1, top], kind)
    a, b = edges[:, None], edges
    for op, wanted in {
        "Add": a + b,
        "Sub": a - b,
        "Mul": a * b,
        "Div": a // b,
        "Mod": a % b,
        "Less": a < b,
        "Max": np.maximum(a, b),
    }.items():
        np.testing.assert_array_equal(output(koila, op, [a, b]).astype(wanted.dtype), wanted, op)
    places = np.array([0, 1, 15, 63, 64], kind)
    for direction, wanted in {"LEFT": a << places, "RIGHT": a >> places}.items():
        got = output(koila, "BitShift", [a, places], direction=direction)
        np.testing.assert_array_equal(got.astype(kind), wanted)
    got = output(koila, "Cast", [edges], to=TensorProto.DOUBLE)
    np.testing.assert_array_equal(got, edges.astype(np.float64))


def test_gradients_pass_through_a_packed_weight(koila):
    x, codes, scale = normal(3, 16), integers(np.uint8, 5, 1, 8), scales(5)
    operands = [Fed(x), codes, scale]
    model, feeds = one_node(MS + "MatMulNBits", operands, K=16, N=5, block_size=16)
    model.graph.node.append(helper.make_node("ReduceSum", ["y"], ["loss"], keepdims=0))
    model.graph.output[0].name = "loss"
    step = run(koila, model, feeds, inference=False, grad_inputs=["x0"], chunk=2)
    weight = (np.stack([codes % 16, codes // 16], -1).reshape(5, 16) - F(8)) * scale[:, None]
    np.testing.assert_allclose(step.tensors["grad/x0"], [weight.sum(0)] * 3, atol=1e-6)
    assert [name for name in step.tensors if name.startswith("grad/")] == ["grad/x0"]
