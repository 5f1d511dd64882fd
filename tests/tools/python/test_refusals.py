"""What a plan cannot do is refused or warned of, with the line and the way out."""

import random

import koila
import numpy
import pytest
import torch
from fitting import backward_of, both, mlp, pair, refused
from torch import nn


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Doing(nn.Module):
    def __init__(self, deed):
        super().__init__()
        self.layer, self.deed = nn.Linear(4, 4), deed
        self.steps, self.memory, self.ready = 0, torch.zeros(4), False

    def forward(self, x):
        return self.deed(self, self.layer(x))


def count(self, y):
    self.steps += 1
    return y * self.steps


def initialise(self, y):
    first, self.ready = not self.ready, True
    return y * 2 if first else y


def clip(self, y):
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


def remember(self, y):
    self.memory = self.memory + y.detach().mean(0)
    return y + self.memory


@pytest.mark.parametrize(
    ("deed", "words"),
    [
        (lambda _, y: y if y.sum() > 0 else -y, ["y if y.sum() > 0", "torch.where"]),
        (lambda _, y: y @ y, ["y @ y", "model.original"]),
        (lambda _, y: y[y > 0], ["depends on the data"]),
        (lambda _, y: y.to_sparse().to_dense(), ["y.to_sparse()", "submodules"]),
        (lambda _, y: Reversed.apply(y) + 1, ["Reversed has a backward", __file__, "detach()"]),
        (lambda _, y: y * random.random(), ["Python's", "y * random.random()", "argument"]),
        (lambda _, y: y * numpy.random.rand(), ["NumPy's", "y * numpy.random.rand()"]),
        (lambda _, y: "text", ["no tensor"]),
        (lambda _, y: (y.register_hook(print), y)[1], ["y.register_hook(print)", "gradient"]),
        (count, ["model.steps", "buffer"]),
        (remember, ["model.memory", "buffer"]),
        (initialise, ["model.ready", "model.original"]),
        (clip, ["y.clamp_", "no_grad"]),
        (lambda self, y: y + self.memory.add_(1), ["self.memory.add_", "register_buffer"]),
        (lambda self, y: (setattr(self.layer.bias, "data", y[0]), y)[1], [".data", "copy_"]),
        (lambda self, y: (self.register_buffer("new", y), y)[1], ["model.new", "register_buffer("]),
        (lambda _, y: (y.data.clamp_(0, 1), y)[1], ["in place"]),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(deed, words):
    model = Doing(deed)
    before = dict(vars(model))
    with refused(*words):
        koila.fit(model)(torch.randn(6, 4))
    assert all(value is before[name] for name, value in vars(model).items())
    assert type(model.layer.weight) is nn.Parameter
    assert not model.memory.any() and not list(model.buffers())


def test_an_attribute_that_forward_sets_is_never_stale():
    def deed(self, y):
        self.penalty, self.steps = y.sum(), y.shape[1]
        return y

    fitted, x = koila.fit(Doing(deed)), torch.randn(6, 4)
    for _ in range(2):
        fitted.penalty, fitted.steps = torch.zeros(()), 0
        loss = fitted(x).sum()
        assert fitted.steps == 4
        with refused("'model.penalty'", "Return it instead", kind=koila.Error):
            torch.add(loss, fitted.penalty)
    assert len(fitted.plans) == 1


def test_hooks_of_inner_modules():
    plain, fitted = pair(mlp(4, 4, 2))
    work = backward_of(torch.randn(6, 4))
    both(plain, fitted, work)
    for model in (plain, fitted):
        model[1].register_forward_hook(lambda module, given, made: made * 2)
    with pytest.warns(koila.CaptureWarning, match="forward hooks of model.1 ran once"):
        both(plain, fitted, work)

    plain, fitted = pair(mlp(4, 4, 2))
    fitted[2].register_full_backward_hook(lambda *_: None)
    with refused("backward hooks of model.2 would never run"):
        work(fitted)
    with torch.no_grad():
        both(plain, fitted, lambda model: model(torch.ones(6, 4)))


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_that_would_see_a_criterion_are_refused(register):
    fitted, x = koila.fit(mlp(4, 4), loss=nn.MSELoss()), torch.randn(6, 4)
    fitted(x, x)
    getattr(fitted, register)(lambda *_: None)
    with refused("has hooks", "leave out loss="):
        fitted(x, x)
    assert fitted(x).shape == (6, 4)


@pytest.mark.parametrize("whole", [True, False])
def test_a_weight_with_gaps_on_the_memory_of_another_is_refused(whole):
    model = mlp(8, 6, 4)
    model[2].weight = nn.Parameter(model[0].weight[:4, :6])
    with refused("weight shares its memory", "model.0.weight" if whole else "another parameter"):
        koila.fit(model if whole else model[2])(torch.randn(5, 8 if whole else 6))
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()


def test_frequent_captures_get_a_warning():
    fitted = koila.fit(lambda x, scale: x * scale)
    with pytest.warns(koila.CaptureWarning, match="12 times.*not a tensor"):
        for scale in range(12):
            assert fitted(torch.ones(2), scale).tolist() == [scale, scale]


def test_the_least_budget_that_is_named_works():
    model, x = mlp(4, 256, 2), torch.randn(300, 4)
    with refused("too little", 'Try budget="', kind=koila.BudgetError) as caught:
        koila.fit(model, "8KiB")(x)
    both(*pair(model, caught.value.required_bytes), backward_of(x))


def test_a_batch_that_cannot_fit_leaves_the_module_usable():
    plain, fitted = pair(mlp(4, 8, 2), "256KiB")
    both(plain, fitted, backward_of(torch.randn(10, 4)))
    with refused("too little", kind=koila.BudgetError):
        fitted(torch.randn(100_000, 4))
    both(plain, fitted, backward_of(torch.randn(12, 4)))


def test_a_backward_call_that_cannot_fit_raises_a_budget_error():
    budget = koila.Budget("4MiB")
    first, second = koila.fit(mlp(4, 256), budget), koila.fit(mlp(600, 600), budget)
    output = first(torch.randn(1500, 4))
    second(torch.randn(2, 600))
    with refused("too little", kind=koila.BudgetError) as caught:
        output.sum().backward()
    assert caught.value.required_bytes > budget.bytes and first[0].weight.grad is None


def test_bad_calls():
    x = torch.randn(3, 4)
    with refused("'input' is a ndarray"):
        koila.fit(mlp(4, 2))(x.numpy())
    with refused("'input' in place", "clone()"):
        koila.fit(nn.ReLU(inplace=True))(x)
    with refused("lazy", "model.original"):
        koila.fit(nn.Sequential(nn.LazyLinear(2)))(x)
    with refused("create_graph", kind=koila.Error):
        koila.fit(mlp(4, 2))(x).sum().backward(create_graph=True)


def test_bad_options():
    with refused("'lots' is not a size", kind=koila.Error):
        koila.fit(mlp(4, 2), "lots")
    with refused("not an optimiser", kind=koila.Error):
        koila.fit(mlp(4, 2), optimizer="lion")
    with refused("not a str", kind=TypeError):
        koila.fit("model.onnx")
