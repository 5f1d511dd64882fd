"""Operators that Koila has no definition for run in LibTorch, and so do their gradients."""

import pytest
import torch
import torch.nn.functional as F
from import_client import RefusalError
from test_torch_operators import Family, batch
from torch import nn
from torch_formats import check_step, save


def pointwise(m, x, k):
    positive = x.abs() + 0.5
    return [
        positive.lgamma(),
        (positive * 1).digamma_(),
        torch.atan2(x, m.vector[:, None, None]),
        torch.xlogy(2.0, positive),
        torch.hypot(x, m.matrix[0]),
        F.softshrink(x),
        x.round(decimals=1),
    ]


def whole(m, x, k):
    rows = x.flatten(1)[:, :6]
    square = x[:, 0] @ x[:, 0].mT + torch.eye(6)
    return [
        *x.cummin(0),
        x.logcumsumexp(2),
        x.median(1).values,
        x.unfold(2, 3, 2),
        x.diagonal(1, 2, 3),
        torch.linalg.solve(square, rows),
        torch.linalg.cholesky(square),
        F.unfold(x, 3, padding=1),
        F.avg_pool2d(x, 2, divisor_override=3),
        torch.vstack([rows, rows.cos(), m.matrix]),
        rows.scatter_reduce(1, k, rows[:, :3].sin(), "amax"),
        torch.kron(m.matrix, m.matrix),
        torch.block_diag(m.matrix, m.matrix),
        torch.hann_window(6) * rows,
    ]


def sampled(m, x, k):
    return [F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)]


@pytest.mark.parametrize(
    ("expressions", "way", "named"),
    [
        (pointwise, "trace", "aten::atan2, aten::digamma"),
        (pointwise, "pt2", "aten::atan2, aten::digamma"),
        (whole, "trace", "aten::cummin (runs whole)"),
        (whole, "pt2", "aten::cummin (runs whole)"),
        (sampled, "trace", "aten::grid_sampler"),
        (sampled, "onnx", "aten::grid_sampler"),
    ],
)
def test_family(koila, tmp_path, expressions, way, named):
    torch.manual_seed(0)
    module = Family(expressions)
    path = save(module, batch(5), way, tmp_path)
    step = check_step(koila, path, module, batch(7), grad_inputs=["x"], chunk=3, example="")
    (note,) = [note for note in step.notes if note.startswith("opaque operators")]
    assert named in note
    assert ("runs whole" in note) == (expressions is whole)
    assert step.chunks >= 3


class Through(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.layer, self.work = nn.Linear(64, 64), work

    def forward(self, x):
        return {"loss": self.work(self.layer(x)).square().mean()}


@pytest.mark.parametrize("work", [lambda h: h.abs().lgamma(), torch.cov])
def test_the_estimate_of_memory_holds_at_the_floor(koila, tmp_path, work):
    torch.manual_seed(0)
    module, inputs = Through(work), {"x": torch.randn(1500, 64)}
    path = save(module, {"x": inputs["x"][:30]}, "trace", tmp_path)
    step = check_step(koila, path, module, inputs, budget=koila.floor(path, inputs))
    assert step.peak_bytes > step.held_bytes


def test_a_size_that_bends_past_the_small_trials_is_right_at_the_plans_own(koila, tmp_path):
    torch.manual_seed(0)
    module = Through(lambda h: h.mean() + torch.linalg.svdvals(h.detach().repeat(1, 8)))
    inputs = {"x": torch.randn(2048, 64)}
    check_step(koila, save(module, {"x": inputs["x"][:30]}, "trace", tmp_path), module, inputs)


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda h: torch.igamma(h.abs(), h.abs().detach()), "cannot differentiate aten::igamma"),
        (lambda h: torch.fft.rfft(h).abs(), "ComplexFloat are not supported"),
        (lambda h: h * torch.poisson(h.abs()), "not supported: aten::poisson"),
        (lambda h: (h.unfold(1, 2, 1).zero_(), h)[1], "may have changed in place"),
    ],
)
def test_what_cannot_be_exact_is_refused(koila, tmp_path, work, words):
    inputs = {"x": torch.randn(5, 64)}
    with pytest.raises(RefusalError, match=words):
        koila.run(save(Through(work), inputs, "trace", tmp_path), inputs)


class Sequences(nn.Module):
    def __init__(self, projection):
        super().__init__()
        self.embed = nn.Embedding(9, 6)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True, proj_size=projection)
        self.gru = nn.GRU(2 * (projection or 5), 7, batch_first=True)
        self.rnn = nn.RNN(7, 9, bias=False, batch_first=True)

    def forward(self, tokens):
        steps, (_, cell) = self.lstm(self.embed(tokens))
        steps, hidden = self.gru(steps)
        logits = self.rnn(steps)[0]
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        return {"loss": loss + cell.square().mean() + hidden.mean(), "logits": logits}


@pytest.mark.parametrize(("way", "projection"), [("onnx", 0), ("trace", 3)])
def test_recurrent_layers_take_any_length(koila, tmp_path, way, projection):
    torch.manual_seed(0)
    module = Sequences(projection)
    path = save(module, {"tokens": torch.randint(9, (5, 4))}, way, tmp_path, free_axes=2)
    for length in (1, 13):
        inputs = {"tokens": torch.randint(9, (7, length))}
        step = check_step(koila, path, module, inputs, chunk=3, example="")
        assert step.chunks >= 3
        assert not any("runs whole" in note for note in step.notes)
