"""Mixed precision has PyTorch's types, and works with its GradScaler."""

import koila
import pytest
import torch
from fitting import close, gradients, mlp, pair
from torch import nn
from torch.nn import functional

NARROW = [torch.bfloat16, torch.float16]


def near(actual, wanted, share=0.02):
    """Within 5 roundings to bfloat16."""
    assert actual.dtype == wanted.dtype
    assert (actual.double() - wanted.double()).norm() <= share * wanted.double().norm()


def near_gradients(fitted, plain):
    for name, wanted in gradients(plain).items():
        near(gradients(fitted)[name], wanted)


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_each_mode_has_a_plan(given):
    plain, fitted = pair(nn.Linear(64, 8, bias=False))
    x = torch.randn(16, 64, dtype=given)
    for dtype in NARROW:
        with torch.autocast("cpu", dtype):
            near(fitted(x), plain(x), 0.004)
    close(fitted(x.float()), plain(x.float()))


def test_a_block_round_the_whole_loop_keeps_its_first_casts():
    plain, fitted = pair(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)))
    x, losses = torch.randn(16, 8), []
    for model in (plain, fitted):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with torch.autocast("cpu", torch.bfloat16):
            for _ in range(3):
                optimizer.zero_grad()
                loss = model(x).float().square().mean()
                loss.backward()
                optimizer.step()
        losses.append(torch.stack([loss, model(x).square().mean()]))
    near(losses[1], losses[0])
    near_gradients(fitted, plain)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv1d(4, 8, 3, bias=False), nn.BatchNorm1d(8), nn.GELU())
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)
        self.mixing = nn.Parameter(torch.randn(8, 8))

    def forward(self, x):
        h = self.block(self.image(x).mT)
        scores = torch.einsum("btc,cd->btd", h, self.mixing)
        h = h * functional.cosine_similarity(scores, h, 2)[..., None]
        return scores, h, functional.mse_loss(scores, h, reduction="none")


@pytest.mark.parametrize("dtype", NARROW)
def test_layers_keep_their_types_in_chunks(dtype):
    plain, fitted = pair(Mixed(), "1MiB")
    x, results = torch.randn(200, 4, 18), []
    for model in (plain, fitted):
        with torch.autocast("cpu", dtype):
            results.append(model(x))
        results[-1][2].sum(2).mean().backward()
    assert fitted.plan.chunks > 1
    for wanted, actual in zip(*results, strict=True):
        near(actual, wanted)
    near(fitted.image[1].running_var, plain.image[1].running_var)
    # Against float32, since PyTorch's own bfloat16 gradient of one weight is over 10% off.
    plain.zero_grad()
    plain(x)[2].sum(2).mean().backward()
    near_gradients(fitted, plain)


class Blocks(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
            inside = super().forward(x)
            with torch.no_grad(), torch.autocast("cpu", torch.float16):
                nested = super().forward(x)
        return inside, nested, super().forward(x)


@pytest.mark.parametrize("on", [False, True])
def test_inner_blocks_turn_it_on_and_off(on):
    plain, fitted = pair(Blocks(64, 8))
    x = torch.randn(16, 64)
    with torch.autocast("cpu", enabled=on, cache_enabled=False):
        for actual, wanted in zip(fitted(x), plain(x), strict=True):
            near(actual, wanted, 2 * torch.finfo(wanted.dtype).eps)


@pytest.mark.parametrize("inside", [False, True])
def test_a_grad_scaler_saves_small_gradients_and_skips_overflows(inside):
    def criterion(y, target):
        return functional.mse_loss(y, target) * 1e-7  # no gradient of this fits float16

    plain, fitted = pair(mlp(8, 256, 4), "512KiB", loss=criterion if inside else False)
    x, target = torch.randn(600, 8), torch.randn(600, 4)
    histories = []
    for model in (plain, fitted):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e6)
        scaler = torch.amp.GradScaler("cpu", 2.0**80, backoff_factor=2**-24, growth_interval=2)
        histories.append([])
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                has_loss = inside and model is fitted
                loss = model(x, target) if has_loss else criterion(model(x), target)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            histories[-1].append(scaler.get_scale())
    assert histories[1] == histories[0] == [2.0**n for n in (56, 32, 32, 33, 33, 34)]
    assert fitted.plan.chunks > 1 and len(fitted.plans) == 1
    near_gradients(fitted, plain)
    close(fitted.state_dict(), plain.state_dict(), 1e-2)


def test_a_change_of_scale_repeats_no_effect():
    layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout()
    fitted = koila.fit(nn.Sequential(*layers), loss=lambda y, target: (y * target).sum())
    results = []
    for _ in range(2):  # only the second call expects the scale
        torch.manual_seed(0)
        fitted.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = fitted(torch.randn(8, 4), torch.randn(8, 64))
        (loss * 16).backward()
        results.append(gradients(fitted))
    close(*results)
    assert fitted[1].num_batches_tracked == 2
