"""Frozen weights stay packed."""

import pytest
import torch
from fitting import close, gradients, pair
from torch import nn

WIDTH, DEPTH = 512, 16  # unpacked, the weights take 16 MiB


def adapted(layer):
    layers = [each for _ in range(DEPTH) for each in (layer(), nn.LayerNorm(WIDTH), nn.Tanh())]
    return nn.Sequential(nn.Linear(8, WIDTH), *layers)


def same_step(plain, fitted):
    x = torch.randn(96, 8)
    losses = [model(x).sin().mean() for model in (plain, fitted)]
    for loss in losses:
        loss.backward()
    close(losses[1], losses[0])
    close(gradients(fitted), gradients(plain), 1e-3)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", False)])
def test_four_bits(kind, nested):
    import bitsandbytes

    def layer():
        made = bitsandbytes.nn.Linear4bit(
            WIDTH, WIDTH, compute_dtype=torch.float32, quant_type=kind, compress_statistics=nested
        )
        return made.to("cpu")  # which packs it

    plain, fitted = pair(adapted(layer), "12MiB")
    assert fitted[1].weight.dtype == torch.uint8
    same_step(plain, fitted)
    assert len(fitted.plans) == 1


def test_eight_bits():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def layer():
        quantize_(made := nn.Linear(WIDTH, WIDTH).requires_grad_(False), Int8WeightOnlyConfig())
        return made

    plain, fitted = pair(adapted(layer), "12MiB")
    assert fitted[1].weight.qdata.dtype == torch.int8
    same_step(plain, fitted)
