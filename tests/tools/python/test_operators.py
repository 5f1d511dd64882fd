"""PyTorch's backward kernels are planned, and split like their forward operators."""

import koila
import pytest
import torch
from fitting import backward_of, both, close, pair
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[:, :3].flatten(2))[0]


def scored(loss, target=torch.sigmoid):
    return Apply(lambda x: loss(x.sigmoid(), target(x.detach().flip(1)), reduction="none"))


def overwritten(x):
    y = x * 2
    y[:, 1:3, ::2] += x[:, :2, ::2].sin()
    return y.relu_()


LAYERS = [
    *(nn.ReLU(True), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.ELU(0.5), nn.SELU(True)),
    *(
        nn.LeakyReLU(0.2, True),
        nn.PReLU(4),
        nn.ReLU6(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.GLU(1),
    ),
    *(nn.Softplus(2), nn.Sigmoid(), nn.LogSigmoid(), nn.Softmax(1), nn.LogSoftmax(2)),
    *(nn.LayerNorm([8, 8]), nn.RMSNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm2d(4).eval()),
    *(nn.BatchNorm2d(4, momentum=None), nn.InstanceNorm2d(4, affine=True)),
    *(nn.Conv2d(4, 4, 3, 2, 1, groups=2), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1)),
    parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
    *(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(3), nn.AdaptiveMaxPool2d(3)),
    *(nn.Upsample(scale_factor=2), nn.Upsample((5, 9), mode="bilinear"), nn.PixelShuffle(2)),
    *(nn.ReflectionPad2d(2), nn.ReplicationPad2d(1), nn.Unfold(2)),
    Recurrent(64, 5, batch_first=True, bidirectional=True),
    *map(scored, (functional.mse_loss, functional.smooth_l1_loss, functional.huber_loss)),
    scored(functional.binary_cross_entropy),
    scored(functional.cross_entropy, lambda x: x.argmax(1)),
    Apply(overwritten),
    Apply(lambda x: x[:, 1, 2:7:2] + x.diagonal(0, 2, 3).sum()),
    Apply(lambda x: x.unfold(2, 3, 2).abs()),
    Apply(lambda x: x.max(1).values + x.amax(2, True)[:, 0] + x.topk(2, 1).values.sum(1)),
    Apply(lambda x: functional.grid_sample(x, x.permute(0, 2, 3, 1)[..., :2], align_corners=True)),
    Apply(lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True)),
    Apply(lambda x: functional.embedding(x[:, 0].argmax(1), x.mean((0, 1)), padding_idx=2)),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_layer_runs_in_chunks(layer):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1, bias=False), layer, Apply(lambda y: y.sin().flatten(1).mean(1))
    )
    plain, fitted = pair(model, "1MiB")  # the layer's input alone takes more
    both(plain, fitted, backward_of(torch.randn(1100, 2, 8, 8)), 1e-3)
    assert len(fitted.plans) == 1 and fitted.plan.chunks > 1


DRAWS = {
    "rand": (torch.rand_like, 0.5, 0.289),
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "normal": (lambda x: torch.normal(x, 2 * x), 1, 2),
    "uniform_": (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 1.155),
    "exponential_": (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
    "bernoulli": (lambda x: torch.bernoulli(x / 4), 0.25, 0.433),
    "dropout": (lambda x: functional.dropout(x, 0.2), 1, 0.5),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_lawful_and_the_same_in_every_plan(name):
    draw, mean, deviation = DRAWS[name]
    x = torch.ones(5000, 8, requires_grad=True)
    fitted = koila.fit(lambda x: x * draw(x.detach()))
    y = fitted(x)
    close((y.mean().item(), y.std().item()), (mean, deviation), 0.03 if mean else 0.3)
    y.sum().backward()
    assert torch.equal(x.grad, y) and not torch.equal(fitted(x), y)
