"""PyTorch's backward kernels are planned, and split like their forward operators."""

import koila
import pytest
import torch
from fitting import backward_of, both, pair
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


def unpooled(x):
    return functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)


def aligned(concatenated):
    """Some samples have too few frames, and some have no labels."""

    def loss(x):
        counts, frames = torch.arange(len(x)) % 4, torch.arange(len(x)) % 15 + 2
        targets = torch.randint(1, 16, (len(x), 5))
        if concatenated:
            targets = targets[torch.arange(5) < counts[:, None]]
            counts, frames = counts.tolist(), frames.tolist()
        scores = x.reshape(-1, 16, 16).transpose(0, 1).log_softmax(2)
        return functional.ctc_loss(scores, targets, frames, counts, 0, "none", True)[:, None]

    return Apply(loss)


def spliced(width):
    """Each sample takes 8 elements of the source: in one row, or scattered."""

    def splice(x):
        place = x[:, 0].flatten(1).argmax(1).view(-1, 1, 1, 1) % 32
        mask = torch.arange(32 * width).view(4, 8, width) % 32 == place
        return x.masked_scatter(mask.expand_as(x), x[:, 0, 0].cos())

    return Apply(splice)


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
    nn.Sequential(nn.Unfold(2), nn.Fold(8, 2)),
    nn.FractionalMaxPool2d(2, 3, _random_samples=torch.rand(1100, 4, 2)),
    nn.ChannelShuffle(2),
    *map(aligned, (False, True)),
    *map(spliced, (1, 8)),
    Apply(unpooled),
    Apply(torch.lgamma),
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


class Experts(nn.Module):
    """The third expert gets no rows."""

    def __init__(self, by_columns):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, 256, 8) / 4)
        self.down = nn.Parameter(torch.randn(4, 256, 8) / 16)
        self.by_columns = by_columns

    def forward(self, x):
        chosen = x[:, :3].argmax(1)
        chosen, order = (chosen + chosen // 2).sort(stable=True)
        ends = (chosen[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
        if self.by_columns:
            hidden = functional.grouped_mm(self.up, x[order].T, offs=ends).T
        else:
            hidden = functional.grouped_mm(x[order], self.up.mT, offs=ends)
        return functional.grouped_mm(hidden.tanh(), self.down, offs=ends)


@pytest.mark.parametrize("by_columns", [False, True])
def test_experts_run_in_chunks_of_rows(by_columns):
    plain, fitted = pair(Experts(by_columns), "1MiB")
    both(plain, fitted, backward_of(torch.randn(2000, 8)), 1e-3)  # 2000 * 256 * 4 hidden bytes
    assert len(fitted.plans) == 1 and fitted.plan.chunks > 1


class Messages(nn.Module):
    def __init__(self, aggregate, width):
        super().__init__()
        self.node, self.edge = nn.Linear(4, 64), nn.Linear(64, width)
        self.aggregate = aggregate

    def forward(self, x, edges):
        nodes = self.node(x)
        messages = self.edge((nodes.index_select(0, edges[0]) * nodes[edges[1]]).tanh())
        return self.aggregate(nodes[:, : messages.shape[1]], edges[1], messages)


def reducing(how, include_self):
    def aggregate(nodes, index, messages):
        index = index[:, None].expand_as(messages)
        return nodes.scatter_reduce(0, index, messages, how, include_self=include_self)

    # The gradient of an extreme looks for it among the messages, so those are kept.
    return pytest.param(aggregate, 4 if how[0] == "a" else 64, id=f"{how}-{include_self}")


@pytest.mark.parametrize(
    ("aggregate", "width"),
    [
        (lambda nodes, index, messages: nodes.index_add(0, index, messages), 64),
        (lambda nodes, index, messages: nodes.index_put((index,), messages, True), 64),
        *(reducing(how, own) for how in ("sum", "mean", "amax", "amin") for own in (False, True)),
    ],
)
def test_messages_pass_in_chunks_of_edges(aggregate, width):
    plain, fitted = pair(Messages(aggregate, width), "1MiB")
    edges = torch.randint(90, (2, 6000))  # 6000 * 64 * 4 bytes, and ten nodes that get no message
    both(plain, fitted, backward_of(torch.randn(100, 4), edges), 1e-3)
    assert len(fitted.plans) == 1 and fitted.plan.chunks > 1


def test_an_operator_with_no_definition_is_tried_at_small_sizes():
    fitted = koila.fit(lambda x: (x @ x.T).lgamma().mean(), 1)
    with pytest.raises(koila.BudgetError) as refusal, torch.profiler.profile():
        fitted(torch.rand(50_000, 2)).item()  # its operand alone takes 10 GB
    assert refusal.value.required_bytes < 16 << 20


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
    assert (y.mean().item(), y.std().item()) == pytest.approx((mean, deviation), 0.03, 0.02)
    y.sum().backward()
    assert torch.equal(x.grad, y) and not torch.equal(fitted(x), y)
