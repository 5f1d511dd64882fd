"""A loss may use any of a module's outputs, and other ones at each step."""

import itertools

import koila
import pytest
import torch
from fitting import both, mlp, pair
from torch import nn


class Heads(nn.Module):
    """All outputs but the first two have an infinite derivative somewhere."""

    def __init__(self):
        super().__init__()
        self.trunk, self.first, self.second = mlp(4, 256, 6), nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, x, extra):
        h = self.trunk(x)
        left, right = h.split(3, 1)
        return (
            self.first(h) + left[:, :2],
            self.second(h * extra),
            (right - right.detach()).sqrt(),
            self.first((h * (h > 0)).log()),
        )


@pytest.mark.parametrize("budget", ["256KiB", "1GiB"])
def test_unused_outputs_add_nothing_and_leave_no_gradient(budget):
    plain, fitted = pair(Heads(), budget)

    def work(model):
        model.zero_grad()
        inputs = [torch.randn(300, width, requires_grad=True) for width in (4, 6)]
        outputs = model(*inputs)
        sum(outputs[i].square().mean() for i in used).backward()
        return [each.grad for each in inputs]

    for used in ([0], [1], [0, 1], [0]):  # noqa: B007
        both(plain, fitted, work)
    assert fitted.second.weight.grad is None
    assert (fitted.plan.chunks > 1) == (budget == "256KiB")

    # An output that is used keeps PyTorch's NaNs.
    used = [0, 2]
    assert work(fitted)[0].isnan().all() and fitted.first.weight.grad.isfinite().all()


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Flatten(), mlp(9, 2))

    def forward(self, views):
        return [self.tower(view) for view in views]


def test_a_shared_weight_ignores_a_branch_that_is_not_finite():
    plain, fitted = pair(Towers().eval())

    def work(model):
        views = [torch.randn(5, 2, 4) / is_used for is_used in used]
        chosen = itertools.compress(model(views), used)
        sum(each.square().mean() for each in chosen).backward()

    for used in list(itertools.product([0, 1], repeat=3))[1:]:  # noqa: B007
        both(plain, fitted, work)


def test_outputs_that_share_a_weight_share_its_accumulator():
    layer = nn.Linear(512, 512)
    fitted = koila.fit(lambda views: [layer(view) for view in views], "1GiB")
    sum(each.square().sum() for each in fitted([torch.randn(4, 512) for _ in range(4)])).backward()
    assert fitted.plan.report()["unchunked_peak_bytes"] < 3 * layer.weight.nbytes


def test_an_input_that_the_loss_ignores_gets_no_gradient():
    fitted = koila.fit(lambda x, y: {"loss": x.sum(), "other": y * 2})
    x, y = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    fitted(x, y)["loss"].backward()
    assert x.grad.tolist() == [1, 1, 1] and y.grad is None
