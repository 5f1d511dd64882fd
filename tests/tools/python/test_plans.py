"""Compiling stops after a few steps, and a step that reads its loss runs once."""

import io
import time

import koila
import pytest
import torch
from fitting import backward_of, both, close, mlp, pair
from koila._plans import disk, plan
from torch import nn
from torch.nn import functional


@pytest.fixture
def runs(monkeypatch):
    """The plans that have run."""
    seen, run = [], koila.Plan._run
    monkeypatch.setattr(koila.Plan, "_run", lambda self, *a: seen.append(self) or run(self, *a))
    return seen


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.head = nn.Conv2d(2, 4, 3, 2, 1), nn.Linear(4, 3)

    def forward(self, x, temperature):
        h = functional.max_pool2d(self.down(x).relu(), 2).flatten(2).mT
        positions = torch.arange(h.shape[1] - 1)[:, None] / h.shape[1]
        return self.head(h[:, 1:] + positions) / temperature


def test_sizes_and_a_scalar_that_change_on_every_step():
    plain, fitted = pair(Images())
    for step in range(12):
        x = torch.randn(2 + step % 5, 2, 12 + 3 * step, 40 - step)
        both(plain, fitted, backward_of(x, 1 + step / 7))
    assert len(fitted.plans) <= 3


def test_a_number_that_only_seemed_to_be_a_size():
    def scale(x, count):
        return (layer(x)[:count] * torch.arange(count)[:, None]).sum()

    layer = nn.Linear(4, 4)
    fitted = koila.fit(scale)
    for rows, count in ((5, 4), (7, 6), (9, 8), (9, 3), (12, 5)):
        x = torch.randn(rows, 4)
        close(fitted(x, count), scale(x, count))


@pytest.mark.parametrize("sizes", [[600] * 7, [600, 500, 550, 450, 400, 520, 610]])
def test_reading_the_loss_and_an_accuracy_adds_no_pass(sizes, runs):
    def work(model):
        model.zero_grad()
        x, y = torch.randn(size, 4), torch.randint(1000, (size,))
        scores = model(x)
        loss = functional.cross_entropy(scores, y)
        logged = loss.item(), (scores.argmax(1) != y).float().mean().item()
        (loss * factor).backward()
        return logged

    plain, fitted = pair(nn.Sequential(nn.BatchNorm1d(4), mlp(4, 8, 1000)), "1MiB")
    factor = 0.5
    for size in sizes:  # noqa: B007
        runs.clear()
        both(plain, fitted, work)
    assert len(runs) == 1
    factor = 0.25  # the guess is wrong, and is not used
    both(plain, fitted, work)
    assert len(runs) == 3


def test_a_guess_is_dropped_when_a_tensor_that_it_read_changes():
    def work(model):
        for step in range(6):
            loss = model(torch.ones(3, 4)).sum()
            loss.item()
            factor.data.fill_(step)
            (loss * factor).backward()

    factor = torch.ones(())
    both(*pair(mlp(4, 2)), work)


def test_a_question_in_every_layer_is_not_quadratic(runs):
    class Asking(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            return y if y.sum() > 0 else -y

    plain, fitted = pair(nn.Sequential(*(Asking(4, 4) for _ in range(12))))
    both(plain, fitted, backward_of(torch.randn(6, 4)))
    assert len(runs) == 13 and len(set(runs)) <= 4


def test_a_plan_is_read_from_disk(tmp_path, monkeypatch):
    def step():
        plain, fitted = pair(mlp(4, 512, 2), "256KiB")
        both(plain, fitted, backward_of(torch.randn(400, 4)))
        return fitted.plan.report()

    monkeypatch.setenv("KOILA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(plan, "SECONDS_WORTH_SAVING", 0)
    written, write = [], disk.write
    monkeypatch.setattr(
        disk, "write", lambda path, saved: written.append(path) or write(path, saved)
    )
    assert step() == step() and len(written) == 1
    written[0].write_bytes(written[0].read_bytes()[:-9])
    step()
    assert len(written) == 2


def test_progress_shows_on_a_terminal_alone(monkeypatch):
    monkeypatch.setattr(plan, "SECONDS_BEFORE_PROGRESS", 0)
    for terminal in (False, True):
        monkeypatch.setattr("sys.stderr", stream := io.StringIO())
        stream.isatty = lambda terminal=terminal: terminal
        with plan._progress("Net\x1b"):
            while terminal and not stream.getvalue():
                time.sleep(0.01)
        assert stream.getvalue().startswith("\rkoila: planning 'Net\\x1b'") == terminal
        assert stream.getvalue().endswith("\r\x1b[K") == terminal
