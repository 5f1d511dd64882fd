"""Weights, gradients and an optimiser's state that do not fit the budget."""

import copy
import re
import resource
from pathlib import Path

import koila
import pytest
import torch
from fitting import backward_of, both, close, gradients, mlp, pair, same_state
from safetensors.torch import load_file, save_file
from torch import nn

WIDTH, DEPTH = 384, 12  # 6.8 MiB of weights
BUDGET = "6MiB"


def deep():
    return mlp(*[WIDTH] * (DEPTH + 1))


def lies_in(folder, tensor):
    """By the kernel's list of this process's mappings."""
    lines = re.findall(r"(?m)^(\w+)-(\w+) .*? (/.*)", Path("/proc/self/maps").read_text())
    address = tensor.data_ptr()
    return any(int(a, 16) <= address < int(b, 16) and str(folder) in name for a, b, name in lines)


def train(model, optimizer, steps=3):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    seen = []
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            loss = (model(torch.randn(300, WIDTH)) - 1).square().mean()
            loss.backward()
        seen += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()]
        optimizer.step()
        scheduler.step()
    return seen


OPTIMIZERS = {
    "adamw": lambda p: torch.optim.AdamW(p, 1e-3, eps=1e-5),
    "fused": lambda p: torch.optim.AdamW(p, 1e-3, eps=1e-5, fused=True),
    "foreach": lambda p: torch.optim.RMSprop(p, 1e-4, eps=1e-4, momentum=0.5, foreach=True),
    "momentum": lambda p: torch.optim.SGD(p, 1.0, momentum=0.9),
    "adagrad": lambda p: torch.optim.Adagrad(p, 1e-3, eps=1e-5),  # it makes its state at once
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimiser_trains_weights_larger_than_the_budget(kind, tmp_path):
    model = deep()
    plain = copy.deepcopy(model)
    optimizer = OPTIMIZERS[kind](model.parameters())
    fitted = koila.fit(model, BUDGET, optimizer=optimizer, spill=tmp_path)
    optimizers = {id(plain): OPTIMIZERS[kind](plain.parameters()), id(fitted): optimizer}
    both(plain, fitted, lambda each: train(each, optimizers[id(each)]))

    assert fitted.budget.peak_bytes <= 6 << 20
    for weight in (each for each in model.parameters() if each.dim() == 2):
        state = [each for each in optimizer.state[weight].values() if each.dim()]
        assert state
        assert all(lies_in(tmp_path, each) for each in (weight, weight.grad, *state))
    assert not lies_in(tmp_path, torch.empty(WIDTH, WIDTH))
    assert not list(tmp_path.iterdir())


def test_a_weight_comes_in_once_a_pass(tmp_path):
    plain, fitted = pair(deep(), BUDGET, spill=tmp_path)
    x = torch.randn(1024, WIDTH)
    both(plain, fitted, lambda model: model(x).square().mean().backward())
    assert fitted.plan.chunks > len(fitted.plan.report()["sweeps"]) > 2
    assert fitted.plan.report()["moved_weight_bytes"] <= 3 * DEPTH * WIDTH * WIDTH * 4
    assert "of gradients" in repr(fitted.plan)


def test_weights_that_fit_stay_where_they_are(tmp_path):
    model = deep()
    koila.fit(model, "1GiB", optimizer="adam", spill=tmp_path)
    assert not lies_in(tmp_path, model[0].weight)


def test_only_frozen_weights_go_if_that_is_enough(tmp_path):
    model = deep().requires_grad_(False)
    model[2].requires_grad_(True)
    plain, fitted = pair(model, "8MiB", spill=tmp_path, optimizer="adam")
    both(plain, fitted, backward_of(torch.randn(64, WIDTH)))
    assert lies_in(tmp_path, model[0].weight)
    assert not lies_in(tmp_path, model[2].weight)


def test_tied_weights_and_shared_memory_stay_shared(tmp_path):
    model = deep()
    model[4].weight = model[0].weight
    model[6].weight = nn.Parameter(model[2].weight.detach().T)
    plain = copy.deepcopy(model)
    plain[6].weight.data = plain[2].weight.detach().T
    fitted = koila.fit(model, BUDGET, spill=tmp_path)
    both(plain, fitted, lambda each: train(each, torch.optim.SGD(each.parameters(), 1.0), 2))
    assert model[6].weight.data_ptr() == model[2].weight.data_ptr()


def test_bfloat16_gradients_stay_in_their_files(tmp_path):
    plain, fitted = pair(deep().bfloat16(), BUDGET, spill=tmp_path)
    x = torch.randn(64, WIDTH).bfloat16()
    for model in (plain, fitted):
        model(x).float().square().mean().backward()
    close(gradients(fitted), gradients(plain), 0.05)
    assert lies_in(tmp_path, fitted[0].weight.grad)


def test_a_run_resumes_from_files_that_are_never_written(tmp_path):
    (spill := tmp_path / "spill").mkdir()
    plain = deep()
    first = OPTIMIZERS["adamw"](plain.parameters())
    train(plain, first, 1)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    torch.save(first.state_dict(), tmp_path / "optimizer.pt")
    saved = {path: path.read_bytes() for path in tmp_path.glob("*.*")}

    with torch.device("meta"):
        model = deep()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), assign=True)
    fitted = koila.fit(model, BUDGET, spill=spill)
    second = OPTIMIZERS["adamw"](model.parameters())
    second.load_state_dict(torch.load(tmp_path / "optimizer.pt", mmap=True))
    both(plain, fitted, lambda each: train(each, first if each is plain else second, 2))
    assert lies_in(spill, second.state[model[0].weight]["exp_avg"])
    assert saved == {path: path.read_bytes() for path in saved}


@pytest.fixture
def fill_the_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda full: resource.setrlimit(
        resource.RLIMIT_FSIZE, (400_000, before[1]) if full else before
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_an_error_that_changes_nothing(tmp_path, fill_the_disk):
    (folder := tmp_path / "run#20260101").mkdir()  # as the compiler names a node
    plain, fitted = pair(deep(), BUDGET, spill=folder)
    work, optimizer = backward_of(torch.randn(8, WIDTH)), OPTIMIZERS["adamw"](fitted.parameters())
    fill_the_disk(True)
    with pytest.raises(koila.Error, match="cannot spill"):
        work(fitted)
    fill_the_disk(False)
    same_state(fitted, plain)

    both(plain, fitted, work)
    fill_the_disk(True)
    with pytest.raises(koila.Error, match="cannot spill"):
        optimizer.step()
    fill_the_disk(False)
    same_state(fitted, plain)
    assert not any(optimizer.state.values())


def test_a_step_that_raises_leaves_later_tensors_in_memory(tmp_path):
    fitted = koila.fit(deep(), BUDGET, spill=tmp_path)
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(fitted.parameters()).step(lambda: 1 / 0)
    assert not lies_in(tmp_path, torch.empty(WIDTH, WIDTH))

    optimizer = torch.optim.SGD(fitted.parameters())
    with pytest.raises(ZeroDivisionError) as kept_by_a_notebook:
        optimizer.step(lambda: 1 / 0)
    optimizer.step()
    assert not lies_in(tmp_path, torch.empty(WIDTH, WIDTH))
    del kept_by_a_notebook


def test_inputs_and_activations_spill(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Tanh(), nn.Linear(256, 2))
    plain, fitted = pair(model, "6MiB", spill=tmp_path)
    x = torch.randn(8192, 256)  # 8 MiB
    both(plain, fitted, lambda each: each(x).square().mean().backward())
    assert "of inputs" in repr(fitted.plan)


def test_a_bad_place_is_named(tmp_path):
    with pytest.raises(koila.Error, match="no folder"):
        koila.fit(deep(), spill=tmp_path / "missing")
    with pytest.raises(koila.Error, match="for a GPU"):
        koila.fit(deep(), spill="host", device="cpu")


def test_a_dry_run_plans_for_a_gpu_from_shapes():
    with torch.device("meta"):
        model = mlp(*[8192] * 33)  # 8 GiB
    x, weights = torch.zeros(4096, 8192), 32 * 8192 * 8193 * 4
    plan = koila.dry_run(model, lambda m: m(x).sum().backward(), "2GiB", device="cuda")
    report = plan.report()
    assert (report["device"], report["peak_bytes"] <= 2 << 30) == ("cuda", True)
    assert 2 * weights < report["moved_weight_bytes"] <= 3 * weights
    assert model[0].weight.is_meta

    with pytest.raises(koila.Error, match="no weights"):
        koila.dry_run(model, lambda m: m(x).sum().item(), "2GiB", device="cuda")
    with pytest.raises(koila.BudgetError):
        koila.dry_run(model, lambda m: m(x).sum().backward(), "2GiB")
