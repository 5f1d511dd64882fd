"""A module on a GPU. Tests that need one are skipped where there is none."""

import koila
import pytest
import torch
from fitting import backward_of, both, close, gradients, mlp, pair, same_state
from torch import nn
from torch.nn import functional

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
BUDGET = "160MiB"  # a GPU holds 96 MiB back, and the rest is too little for ROWS at once
ROWS = 20_000


@pytest.fixture(autouse=True)
def _full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def network():
    return nn.Sequential(mlp(8, 2048), nn.LayerNorm(2048), nn.Tanh(), nn.Linear(2048, 4)).cuda()


aten = torch.ops.aten


def attend(q, k, v, bias=None):
    return functional.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None)


def normalise(x, w, b, mean, variance):
    return functional.batch_norm(x, mean, variance, w, b, True, 0.1, 1e-5)


HEADS, VECTORS = [(3, 2, 16, 8)] * 3, [(3, 2, 4, 4), (2,), (2,), (2,), (2,)]
GPU_OPERATORS = {
    "flash": (HEADS, attend, lambda *x: aten._scaled_dot_product_flash_attention(*x, 0.0, True)),
    "efficient": (
        [*HEADS, (3, 2, 16, 16)],
        attend,
        lambda *x: aten._scaled_dot_product_efficient_attention(*x, True),
    ),
    "cudnn": (
        HEADS,
        attend,
        lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, True, 0.0, True),
    ),
    "batch norm": (VECTORS, normalise, lambda *x: aten.cudnn_batch_norm(*x, True, 0.1, 1e-5)),
}


@pytest.mark.parametrize("name", GPU_OPERATORS)
def test_a_gpus_own_operators_are_planned(name):
    """No kernel of theirs runs, so they can be recorded on any machine."""
    shapes, plain, recorded = GPU_OPERATORS[name]
    results = []
    for function in (plain, koila.fit(lambda *x: recorded(*x)[0])):
        torch.manual_seed(0)
        given = [torch.randn(s, requires_grad=i < 3 or len(s) > 1) for i, s in enumerate(shapes)]
        (y := function(*given)).sin().sum().backward()
        results.append((y, given, [each.grad for each in given]))
    close(*results)


def test_dropout_in_a_gpus_attention_has_one_mask_in_both_directions():
    def dropping(q, v):
        return aten._scaled_dot_product_efficient_attention(q, q, v, None, True, 0.5)[0]

    q, v = torch.randn(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    weights = koila.fit(dropping)(q, v)
    seen = weights.tolist()
    weights.sum().backward()
    close(v.grad[..., 0], torch.tensor(seen).sum(2))
    assert 0.3 < (weights == 0).float().mean() < 0.7


@needs_gpu
@pytest.mark.parametrize("place", ["cuda", "cpu"])
def test_inputs_on_the_gpu_or_the_host(place):
    plain, fitted = pair(network(), BUDGET)
    for rows in (ROWS, 1000):
        x = torch.randn(rows, 8, device=place, requires_grad=True)
        moved = x.detach().cuda().requires_grad_()
        close(backward_of(x)(fitted), backward_of(moved)(plain), 1e-3)
        close(x.grad, moved.grad.to(place), 1e-3)
        assert rows < ROWS or fitted.plan.chunks > 1
    same_state(fitted, plain, 1e-3)
    assert fitted.budget.peak_bytes <= fitted.budget.bytes


class Wandering(nn.Conv2d):
    """It has a channels-last weight, tensors that are no buffers, and a result on the host."""

    def __init__(self):
        super().__init__(3, 4, 3)
        self.to("cuda", memory_format=torch.channels_last)
        self.on_host, self.with_gaps = torch.rand(4), torch.rand(8, device="cuda")[::2]

    def forward(self, x):
        literal = torch.tensor([1.0, 2, 3, 4], device=x.device)
        y = super().forward(x).mean((2, 3))
        return (y * literal + self.on_host.to(x.device) * self.with_gaps).cpu()


@needs_gpu
def test_constants_and_results_on_either_device():
    both(*pair(Wandering()), backward_of(torch.randn(5, 3, 6, 6, device="cuda")))


@needs_gpu
def test_a_move_between_devices_is_followed():
    plain, fitted = pair(mlp(4, 8, 2))
    for place in ("cpu", "cuda", "cpu"):
        both(plain.to(place), fitted.to(place), backward_of(torch.randn(6, 4, device=place)))


@needs_gpu
def test_the_callers_stream():
    plain, fitted = pair(network(), BUDGET)
    x = torch.randn(ROWS, 8, device="cuda")
    wanted = backward_of(x)(plain)
    torch.cuda.synchronize()
    for _ in range(2):  # compiling takes long enough to hide a race
        fitted.zero_grad()
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(10**8)
            actual = backward_of(late.copy_(x))(fitted)
        torch.cuda.synchronize()
        close(actual, wanted, 1e-3)
        same_state(fitted, plain, 1e-3)


@needs_gpu
def test_dropout_follows_the_gpus_seed():
    fitted, x = koila.fit(nn.Dropout(), BUDGET), torch.ones(64, 64, device="cuda")
    torch.cuda.manual_seed(3)
    first, second = fitted(x), fitted(x)
    torch.cuda.manual_seed(3)
    assert torch.equal(fitted(x), first) and not torch.equal(first, second)


@needs_gpu
@pytest.mark.parametrize("place", ["cuda", "cpu"])
def test_float16_with_a_grad_scaler(place):
    plain, fitted = pair(network(), BUDGET, loss=functional.cross_entropy)
    x, labels = torch.randn(ROWS, 8, device=place), torch.randint(4, (ROWS,), device=place)
    scalers = [torch.amp.GradScaler("cuda", 2.0**44, backoff_factor=2**-32) for _ in range(2)]
    losses = [
        lambda: functional.cross_entropy(plain(x.cuda()), labels.cuda()),
        lambda: fitted(x, labels),
    ]
    for model, scaler, loss in zip((plain, fitted), scalers, losses, strict=True):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                value = loss()
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**12
    for name, wanted in gradients(plain).items():
        assert (gradients(fitted)[name] - wanted).norm() < 0.02 * wanted.norm()


@needs_gpu
def test_auto_takes_what_torch_has_cached():
    free, _ = torch.cuda.mem_get_info()
    torch.empty(free * 3 // 4, dtype=torch.uint8, device="cuda")
    plain, fitted = pair(network(), koila.Budget("auto"))
    both(plain, fitted, backward_of(torch.randn(100, 8, device="cuda")))
    assert free / 2 < fitted.budget.bytes < torch.cuda.mem_get_info()[1]


@needs_gpu
@pytest.mark.parametrize("place", [None, "host", "folder"])
def test_a_model_larger_than_the_budget_stays_on_the_host(place, tmp_path):
    spill = tmp_path if place == "folder" else place
    plain, fitted = pair(mlp(*[2048] * 13), BUDGET, device="cuda", spill=spill)  # 192 MiB
    plain, fitted, x = plain.cuda(), fitted.to("cuda"), torch.randn(4096, 2048).cuda()
    for model in (plain, fitted):
        loss = model(x).square().mean()
        assert loss.is_cuda
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9).step()
    assert fitted[0].weight.is_cpu
    same_state(fitted, plain.cpu(), 1e-3)
