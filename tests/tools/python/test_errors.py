"""An error says what, where and what to do, and changes no gradient."""

import signal

import koila
import pytest
import torch
from fitting import Doing, backward_of, both, close, mlp, pair, refused
from torch import nn


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        (lambda _, y: y[torch.tensor([9])], ["out of range", "y[torch.tensor([9])]"]),
        (lambda _, y: torch.linalg.cholesky(y[:4] * 0), ["positive-definite", "cholesky(y[:4]"]),
        (lambda _, y: y @ y, ["6x4 and 6x4", "y @ y"]),
        (lambda _, y: y.T.view(-1), ["view size is not compatible"]),
    ],
)
def test_an_error_has_the_users_line_and_prints_nothing(deed, words, capfd):
    fitted = koila.fit(Doing(deed))
    with pytest.raises(RuntimeError) as caught:
        fitted(torch.randn(6, 4)).sum().backward()
    text = str(caught.getrepr(style="native"))
    assert all(word in text for word in words), text
    assert fitted.layer.weight.grad is None and capfd.readouterr() == ("", "")


def test_a_step_that_fails_updates_no_statistics():
    plain, fitted = pair(nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4)))
    with refused("out of range", kind=koila.Error):
        backward_of(torch.arange(6))(fitted)
    plain[1].num_batches_tracked += 1
    both(plain, fitted, backward_of(torch.arange(5)))


def test_a_step_that_fails_keeps_an_earlier_calls_statistics():
    plain, fitted = pair(nn.Sequential(mlp(4, 4), nn.BatchNorm1d(4, momentum=0.5)), "256KiB")
    x = torch.randn(6, 4)
    plain(x), fitted(x)
    with refused("too little", kind=koila.BudgetError):
        fitted(torch.randn(100_000, 4)).sum().backward()
    close(fitted[1].running_mean, plain[1].running_mean)


def test_an_interrupt_leaves_the_gradients():
    plain, fitted = pair(mlp(4, 256, 256, 256, 2), "4MiB")
    work = backward_of(torch.randn(30_000, 4))
    both(plain, fitted, work)
    loss, handler = fitted(torch.randn(30_000, 4)).sum(), signal.default_int_handler
    before = signal.signal(signal.SIGPROF, handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.03)
            loss.backward()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    both(plain, fitted, work)


def test_frequent_compiles_get_a_warning():
    fitted = koila.fit(Doing(lambda self, y: nn.functional.leaky_relu(y, self.steps)))
    with pytest.warns(koila.CaptureWarning, match="12 times"):
        for step in range(12):
            fitted.steps = 0.5 + step
            backward_of(torch.ones(6, 4))(fitted)


def test_the_least_budget_that_is_named_works():
    model, x = mlp(4, 256, 2), torch.randn(300, 4)
    with refused("too little", 'Try budget="', kind=koila.BudgetError) as caught:
        backward_of(x)(koila.fit(model, "8KiB"))
    least = caught.value.required_bytes
    with refused("too little", kind=koila.BudgetError):
        koila.fit(model, least - 4096)(x).square().mean().backward()
    both(*pair(model, least), lambda model: model(x).square().mean().backward())


def test_a_batch_that_cannot_fit_leaves_the_module_usable():
    plain, fitted = pair(mlp(4, 8, 2), "256KiB")
    both(plain, fitted, backward_of(torch.randn(10, 4)))
    with refused("too little", kind=koila.BudgetError):
        backward_of(torch.randn(100_000, 4))(fitted)
    both(plain, fitted, backward_of(torch.randn(12, 4)))


def test_an_operator_that_runs_whole_names_a_budget_that_works():
    model, x = Doing(lambda _, y: torch.fft.fft(y.repeat(1, 64)).abs().mean()), torch.randn(500, 4)
    budget = 2**18
    with refused("cannot run in chunks", "torch.fft.fft(", kind=koila.BudgetError) as caught:
        koila.fit(model, budget)(x).item()
    assert caught.value.required_bytes > budget


def test_another_modules_weights_count():
    budget = koila.Budget("4MiB")
    first, second = koila.fit(mlp(4, 256), budget), koila.fit(mlp(600, 600), budget)
    backward_of(torch.randn(2, 600))(second)
    with refused("too little", kind=koila.BudgetError) as caught:
        backward_of(torch.randn(100_000, 4))(first)
    assert caught.value.required_bytes > budget.bytes and first[0].weight.grad is None


def test_bad_options():
    with refused("'lots' is not a size", kind=koila.Error):
        koila.fit(mlp(4, 2), "lots")
    with refused("not an optimiser", kind=koila.Error):
        koila.fit(mlp(4, 2), optimizer="lion")
    with refused("not a str", kind=TypeError):
        koila.fit("model.onnx")
    with refused("no axis 2", kind=koila.Error):
        koila.lazy(torch.ones(3), batch=2)
