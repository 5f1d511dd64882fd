"""The operators that onnxruntime's optimiser writes, against onnxruntime."""

import numpy as np
import pytest
from onnx_nodes import Fed, agrees, integers, normal

MS = "com.microsoft::"


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


def test_activations(koila):
    x, bias = Fed(normal(5, 3, 8)), normal(8)
    agrees(koila, MS + "Gelu", [x])
    agrees(koila, MS + "BiasGelu", [x, bias])
    agrees(koila, MS + "FastGelu", [x, bias])
    agrees(koila, MS + "FastGelu", [x])
    agrees(koila, MS + "QuickGelu", [x])
    agrees(koila, MS + "QuickGelu", [x], alpha=1.0)


def test_layer_norms(koila):
    x, skip = Fed(normal(5, 3, 8)), Fed(normal(5, 3, 8))
    scale, shift, bias = normal(3, 8)
    agrees(koila, "SimplifiedLayerNormalization", [x, scale], epsilon=0.1)
    agrees(koila, MS + "SkipLayerNormalization", [x, skip, scale, shift, bias], "y _ _ sum")
    agrees(koila, MS + "SkipLayerNormalization", [x, normal(3, 8), scale])
    agrees(koila, MS + "SkipSimplifiedLayerNormalization", [x, skip, scale, bias], "y _ _ sum")


def test_embeddings(koila):
    ids, segments, places = (Fed(integers(np.int32, 5, 3, low=0, high=n)) for n in (9, 2, 4))
    mask = Fed((np.arange(3) < integers(np.int32, 5, 1, low=1, high=4)).astype(np.int32))
    words, positions, kinds = normal(9, 8), normal(4, 8), normal(2, 8)
    name, norm = MS + "EmbedLayerNormalization", [*normal(2, 8)]
    agrees(koila, name, [ids, segments, words, positions, kinds, *norm, mask], "y lengths sum")
    agrees(koila, name, [ids, None, words, positions, None, *norm, None, places], "y lengths")


def test_products(koila):
    a, b = Fed(normal(5, 2, 4, 3)), Fed(normal(5, 2, 6, 4))
    agrees(koila, MS + "FusedMatMul", [a, b], transA=1, transB=1, alpha=0.3)
    a = Fed(normal(3, 5, 2, 4), (None, "batch"))
    agrees(koila, MS + "FusedMatMul", [a, b], transBatchA=1, transB=1)
    gemm = [Fed(normal(5, 4)), normal(3, 4), normal(3)]
    agrees(koila, MS + "FusedGemm", gemm, transB=1, activation="LeakyRelu", activation_alpha=0.2)
    conv = [Fed(normal(5, 2, 4, 4)), normal(3, 2, 3, 3), normal(3), Fed(normal(5, 3, 2, 2))]
    agrees(koila, MS + "FusedConv", conv, activation="Relu")
    for activation in "Clip", "HardSigmoid":
        agrees(
            koila, MS + "FusedConv", conv[:2], activation=activation, activation_params=[0.1, 0.6]
        )


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("kind", ["none", "ends", "starts", "keys", "pairs"])
def test_self_attention(koila, kind, unidirectional):
    ends = integers(np.int32, 5, low=3, high=6)
    seen = integers(np.int32, 5, 3, 5, low=0, high=2) | (np.arange(5) == 0)
    mask = {
        "ends": Fed(ends),
        "starts": Fed(np.concatenate([ends, ends - 3]), ("both",)),
        "keys": Fed(seen[:, 0]),
        "pairs": Fed(seen),
    }.get(kind)
    past = Fed(normal(2, 5, 2, 2, 4), (None, "batch", None, "past"))
    operands = [Fed(normal(5, 3, 8)), normal(8, 24) / 3, normal(24), mask, past]
    agrees(
        koila, MS + "Attention", operands, "y present", num_heads=2, unidirectional=unidirectional
    )


def test_self_attention_with_a_bias_and_other_widths(koila):
    operands = [Fed(normal(5, 3, 8)), normal(8, 14), normal(14), None, None, normal(1, 2, 3, 3)]
    agrees(koila, MS + "Attention", operands, num_heads=2, qkv_hidden_sizes=[4, 4, 6], scale=0.1)


def test_multi_head_attention(koila):
    name = MS + "MultiHeadAttention"
    q, k, v = (Fed(normal(5, 3, 8)) for _ in range(3))
    past = [Fed(normal(5, 2, 4, 4), ("batch", None, "past")) for _ in range(2)]
    mask = Fed(integers(np.int32, 5, 7, low=0, high=2) | (np.arange(7) == 0))
    operands = [q, k, v, normal(24), mask, Fed(normal(5, 1, 3, 7)), *past]
    agrees(koila, name, operands, "y keys values", num_heads=2, unidirectional=1)
    agrees(koila, name, [q, *past, normal(24)], num_heads=2)
    lengths = Fed(integers(np.int32, 5, low=1, high=4))
    agrees(koila, name, [q, k, Fed(normal(5, 3, 6)), None, lengths], num_heads=2, scale=0.2)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(koila, interleaved):
    name, tables = MS + "RotaryEmbedding", [*normal(2, 9, 2)]
    places = Fed(integers(np.int64, 5, 3, low=0, high=9))
    agrees(koila, name, [Fed(normal(5, 3, 8)), places, *tables], interleaved=interleaved)
    operands = [Fed(normal(5, 2, 3, 6)), np.array([4]), *tables]
    agrees(koila, name, operands, interleaved=interleaved, num_heads=2, rotary_embedding_dim=4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
        {"local_window_size": 2},
        {"softcap": 0.5, "scale": 0.7},
        {"smooth_softmax": 1},
    ],
)
@pytest.mark.parametrize(
    ("past", "length", "ends"), [(0, 3, [3] * 3), (4, 1, [5, 3, 1]), (2, 3, [5])]
)
def test_group_query_attention(koila, settings, past, length, ends):
    batch = len(ends)
    fresh = [Fed(normal(batch, length, heads * 16)) for heads in (4, 2, 2)]
    if "do_rotary" in settings:
        fresh = [Fed(normal(batch, length, 8 * 16)), None, None]
    caches = [Fed(normal(batch, 2, past, 16), ("batch", None, "past")) for _ in range(2)]
    lengths = [Fed(np.array(ends, np.int32) - 1), np.int32(past + length)]
    tables = [*normal(2, 9, 8)] if "do_rotary" in settings else []
    operands = fresh + caches + lengths + tables
    name = MS + "GroupQueryAttention"
    agrees(koila, name, operands, "y keys values", num_heads=4, kv_num_heads=2, **settings)


def test_group_query_attention_as_onnxruntime_saves_it(koila):
    """It writes out the defaults, and the total length may be an input."""
    fresh = [Fed(normal(1, 3, 32), ()) for _ in range(3)]
    caches = [Fed(normal(1, 2, 2, 16), ()) for _ in range(2)]
    lengths = [Fed(np.array([4], np.int32), ()), Fed(np.array(5, np.int32), ())]
    settings = {"num_heads": 2, "kv_num_heads": 2, "k_quant_type": "NONE", "v_quant_type": "NONE"}
    agrees(koila, MS + "GroupQueryAttention", fresh + caches + lengths, "y keys values", **settings)
