"""Attention as models write it, through koila.fit, whole and at the least budget."""

import copy
import math
import os

import koila
import pytest
import torch
import torch.nn.functional as F
from fitting import backward_of, both, close, pair, same_state
from torch import nn

DEVICE = os.environ.get("KOILA_TEST_DEVICE", "cpu")
HEADS, WIDTH, LENGTH = 4, 8, 600


def positions(real):
    column = torch.arange(real.shape[-1], device=real.device)
    return column[:, None], column


def causal(q, k, v, real, bias):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


def padded_window(q, k, v, real, bias):
    row, column = positions(real)
    return F.scaled_dot_product_attention(q, k, v, real & (column <= row) & (row - column < 90))


def packed(q, k, v, real, bias):
    document = real.cumsum(-1) // 150
    return F.scaled_dot_product_attention(q, k, v, document == document.mT)


def learned_bias(q, k, v, real, bias):
    row, column = positions(real)
    return F.scaled_dot_product_attention(q, k, v, bias[:, (row - column).clamp(-4, 4) + 4])


def lowest_added(q, k, v, real, bias):
    """A row that is masked whole gives the mean of all the values."""
    row, column = positions(real)
    mask = torch.where(real & (column <= row), 0.0, torch.finfo(q.dtype).min)
    return (q @ k.mT / math.sqrt(WIDTH) + mask).softmax(-1) @ v


def filled(q, k, v, real, bias):
    row, column = positions(real)
    return (q @ k.mT).masked_fill(~real | (column > row), -1e9).softmax(-1) @ v


def one_query(q, k, v, real, bias):
    """Only the keys can be split."""
    return F.scaled_dot_product_attention(q[:, :, :1], k, v, real)


class Layers(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.bias = nn.Parameter(torch.randn(HEADS, 9))
        self.layers = nn.ModuleList(nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH) for _ in range(2))

    def forward(self, x, real):
        for layer in self.layers:
            q, k, v = layer(x).unflatten(-1, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
            mixed = self.attend(q, k, v, real[:, None, None], self.bias)
            x = x + mixed.transpose(1, 2).flatten(2)
        return x.square().mean()


@pytest.mark.parametrize(
    "attend", [causal, padded_window, packed, learned_bias, lowest_added, filled, one_query]
)
def test_whole_and_at_the_floor(attend):
    plain = Layers(attend).to(DEVICE)
    x = torch.randn(2, LENGTH, HEADS * WIDTH, device=DEVICE)
    real = (torch.arange(LENGTH) >= torch.tensor([[0], [200]])).to(DEVICE)
    with pytest.raises(koila.BudgetError) as refusal:
        koila.fit(copy.deepcopy(plain), 1)(x, real).backward()
    fitted = [koila.fit(copy.deepcopy(plain), b) for b in ("1GiB", refusal.value.required_bytes)]

    # PyTorch's fused kernels lose the gradient of a row that a finite number masks whole.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        wanted = plain(x, real)
    wanted.backward()
    for model in fitted:
        loss = model(x, real)
        loss.backward()
        close(loss, wanted)
        same_state(model, plain)
    # Less than one sample's scores in one layer, which the learned bias is as large as.
    if DEVICE == "cpu" and attend is not learned_bias:
        assert refusal.value.required_bytes < HEADS * LENGTH * LENGTH * 4


@pytest.mark.parametrize("attend", [lowest_added, filled])
def test_attention_that_is_spelled_out_is_fused(attend):
    fitted = koila.fit(Layers(attend), "1GiB")
    fitted(
        torch.randn(1, LENGTH, HEADS * WIDTH), torch.ones(1, LENGTH, dtype=torch.bool)
    ).backward()
    assert fitted.plan.report()["unchunked_peak_bytes"] < HEADS * LENGTH * LENGTH * 4


@pytest.mark.parametrize("hooked", range(3))
def test_a_hook_inside_attention_changes_its_gradients(hooked):
    def attend(q, k, v, real, bias):
        stages = [scores := q @ k.mT, scaled := scores / 3, weights := scaled.softmax(-1)]
        stages[hooked].register_hook(lambda gradient: gradient * 2)
        return weights @ v

    plain, fitted = pair(Layers(attend))
    both(plain, fitted, backward_of(torch.randn(2, 20, HEADS * WIDTH), torch.ones(2, 20)))


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_language_model_holds_nothing_that_is_quadratic(family, padded):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=100,
        use_cache=False,
    )
    plain = getattr(transformers, f"{family}ForCausalLM")(config).to(DEVICE)
    model = koila.fit(copy.deepcopy(plain), "1GiB", outputs=[])
    tokens = torch.randint(16, (1, 4096), device=DEVICE)
    batch = {"input_ids": tokens, "labels": tokens}
    if padded:
        batch["attention_mask"] = (torch.arange(4096, device=DEVICE) >= 1000).long()[None]
    for one in (plain, model):
        one(**batch).loss.backward()
    same_state(model, plain)
    if DEVICE == "cpu":  # less than a mask of one byte for each pair
        assert model.plan.report()["unchunked_peak_bytes"] < 4096 * 4096
