"""The user's Python runs on every step, and means what it says."""

import copy
import io
import pickle
import random

import koila
import numpy
import pytest
import torch
from fitting import Doing, alike, backward_of, both, close, mlp, pair, same_state
from torch import nn
from torch.nn import functional


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient @ ctx.saved_tensors[0], gradient.T @ gradient


@torch.library.custom_op("koila_test::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * ctx.saved_tensors[0] ** 2 * gradient,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Tagged(torch.Tensor):
    pass


def count(self, y):
    self.steps += 1
    return y * self.steps


def remember(self, y):
    self.memory = self.memory + y.detach().mean(0)
    return y + self.memory


def clip(self, y):
    with torch.no_grad():
        y.clamp_(0, 1)
    return y


def replace_data(self, y):
    self.layer.bias.data = y.detach().mean(0)
    return y * self.layer.bias


def slope_of(self, y):
    (slope,) = torch.autograd.grad(y.tanh().sum(), y, create_graph=True)
    return y + slope


def through_numpy(self, y):
    z = y.detach() * 2
    z.numpy()[0] = 7
    return y * z


def change_an_array(self, y):
    first = y * torch.from_numpy(self.array)
    self.array += 1
    return first + torch.from_numpy(self.array)


def enqueue(self, y):
    scores = y @ self.queue.clone()
    self.queue[:, self.steps : self.steps + 2] = y.detach()[:2].T
    self.steps += 2
    return scores


def hook_an_activation(self, y):
    y.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01) * gradient.norm().item())
    return y


DEEDS = {
    "branch": lambda _, y: y if y.sum() > 0 else -y,
    "item": lambda _, y: y / y.abs().max().item(),
    "tolist": lambda _, y: y[y.argmax(0).tolist()],
    "literal": lambda _, y: y * torch.tensor([y[0, 0].detach(), 1, 2, 3]),
    "mask": lambda _, y: y[y > 0],
    "rows": lambda _, y: y[y[:, 0] > 0].cumsum(0),
    "unique": lambda _, y: y * len(y.round().unique()),
    "sparse": lambda _, y: y.to_sparse().to_dense(),
    "complex": lambda _, y: (torch.view_as_complex(y.view(-1, 2, 2)).conj() * 1j).imag,
    "bits": lambda _, y: y * (y.detach().view(torch.int32) >> 31),
    "function": lambda self, y: Reversed.apply(y, self.layer.weight) + 1,
    "custom": lambda _, y: cube(y).tanh(),
    "python's generator": lambda _, y: y * random.random(),
    "torch's generator": lambda _, y: y * torch.randn(y.shape, generator=torch.Generator()),
    "permutation": lambda _, y: y[torch.randperm(len(y))],
    "write to data": lambda _, y: (y.data.clamp_(0, 1), y)[1],
    "write to a tensor": lambda self, y: y + self.memory.add_(1),
    "new buffer": lambda self, y: (self.register_buffer("new", y.detach()), y)[1],
    "out": lambda _, y: y * torch.mul(y.detach(), 2, out=torch.empty(0)),
    "squeeze_": lambda _, y: (y[:, None] * 2).squeeze_(1).t_(),
    "deep copy": lambda self, y: (
        y * copy.deepcopy(self.layer).weight.sum() + copy.deepcopy(self.queue)[0, :4]
    ),
    "empty view": lambda _, y: (y[1:3, :0].fill_(1), y)[1],
    "tensor_split": lambda _, y: torch.tensor_split(y, (y[0, :1] > 0).long() + 1)[0],
    "subclass": lambda _, y: (y * torch.ones(4).as_subclass(Tagged)).as_subclass(torch.Tensor),
    "quantised": lambda _, y: (
        y + torch.quantize_per_tensor(y.detach(), 0.5, 0, torch.qint8).dequantize()
    ),
    "vmap": lambda _, y: torch.vmap(torch.outer)(y, y),
    **{each.__name__: each for each in (count, remember, clip, replace_data, slope_of, enqueue)},
    **{each.__name__: each for each in (through_numpy, change_an_array, hook_an_activation)},
}


@pytest.mark.parametrize("name", DEEDS)
def test_a_few_steps_are_pytorchs(name):
    _, fitted = alike(Doing(DEEDS[name]))
    assert all(type(each) is torch.Tensor for each in (fitted.memory, *fitted.buffers()))
    assert all(type(each) is nn.Parameter for each in fitted.parameters())


def test_settings_are_read_on_every_step():
    def work(model):
        for step in range(3):
            model.settings["loss"]["terms"]["weight"] = step + 0.5
            model.array[2] = step
            backward_of(torch.randn(6, 4))(model)

    model = Doing(lambda s, y: y * s.settings["loss"]["terms"]["weight"] + torch.tensor(s.array))
    model.settings = {"loss": {"terms": {}}}
    both(*pair(model), work)


def test_hooks_run_on_every_step():
    def work(model):
        seen = []
        handles = [
            model[0].register_forward_hook(lambda _, given, made: seen.append(made.detach())),
            model[1].register_forward_pre_hook(lambda _, given: -given[0]),
            model[2].register_full_backward_hook(lambda _, given, made: seen.append(given[0])),
        ]
        for _ in range(3):
            backward_of(torch.randn(6, 4))(model)
            handles.pop().remove()
        return seen

    both(*pair(mlp(4, 4, 2)), work)


def test_arguments_may_change():
    def change(x, skips, batch):
        batch["y"] = x.mul_(2) + skips.pop()
        return batch

    x, skips, batch = torch.ones(3), [torch.ones(3)], {}
    assert koila.fit(change)(x, skips, batch) is batch
    assert (x.tolist(), skips, batch["y"].tolist()) == ([2] * 3, [], [3] * 3)


def test_functional_transforms_around_the_module():
    plain, fitted = pair(mlp(4, 4, 2))
    for transform in (torch.vmap, torch.func.jacrev):
        close(transform(fitted)(x := torch.randn(3, 4)), transform(plain)(x))


def test_a_modules_own_attributes_come_first():
    model = mlp(4, 2)
    model.budget = 3
    assert koila.fit(model).budget == 3


def test_a_lazy_module_is_initialised():
    fitted = koila.fit(nn.Sequential(nn.LazyLinear(20), nn.Tanh()))
    x = torch.randn(5, 4)
    close(fitted(x), fitted.original(x))
    assert type(fitted.original[0]) is nn.Linear and fitted[0].weight.std() > 0.1


def test_gradients_by_autograd_grad_are_plain():
    def work(model):
        x = torch.randn(600, 4, requires_grad=True)
        gradients = torch.autograd.grad(model(x).square().mean(), [x, *model.parameters()])
        assert {type(each) for each in gradients} == {torch.Tensor}
        return gradients

    plain, fitted = pair(mlp(4, 512, 2), "512KiB")
    both(plain, fitted, work)
    assert len(fitted.plans) == 1 and fitted.plan.chunks > 1


def test_a_gradient_penalty_runs_in_chunks():
    def work(model):
        x = torch.randn(600, 4, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        torch.autograd.backward([(slope.norm(dim=1) - 1).square().mean()])

    plain, fitted = pair(mlp(4, 512, 1), "512KiB")
    both(plain, fitted, work)
    assert len(fitted.plans) == 1 and fitted.plan.chunks > 1


def test_two_backward_passes_through_one_graph():
    def work(model):
        y = model(torch.randn(6, 4))
        y.retain_grad()
        y.sum().backward(retain_graph=True)
        y.square().sum().backward()
        return y.grad

    both(*pair(mlp(4, 4, 2)), work)


def test_a_plain_tensor_takes_deferred_parts():
    def work(model):
        joined, total = torch.zeros(2, 6, 2), torch.zeros(())
        for part in range(2):
            joined[part] = model(torch.randn(6, 4))
        loss = joined.square().mean()
        total += loss.detach()
        loss.backward()
        return joined, total

    both(*pair(mlp(4, 4, 2)), work)


@pytest.mark.parametrize("training", [False, True])
def test_reads_that_go_round_the_dispatcher(training):
    def work(model):
        def new():
            with torch.set_grad_enabled(training):
                return model(torch.ones(3, 4)).detach()

        torch.save(new(), file := io.BytesIO())
        file.seek(0)
        texts.append((repr(new().round(decimals=2)), f"{new().sum():.3f}"))
        copies = torch.load(file), copy.deepcopy(new()), pickle.loads(pickle.dumps(new()))
        return copies, new().tolist(), numpy.asarray(new()), torch.from_dlpack(new())

    texts = []
    both(*pair(mlp(4, 2)), work)
    assert texts[0] == texts[1]


def test_packed_sequences():
    def run(self, y):
        lengths = torch.tensor([3, 1, 2])
        packed = nn.utils.rnn.pack_padded_sequence(y[:3, :, None], lengths, True, False)
        return nn.utils.rnn.pad_packed_sequence(self.cell(packed)[0])[0]

    model = Doing(run)
    model.cell = nn.GRU(1, 3)
    alike(model)


def test_an_optimisers_step_inside_a_method():
    class Learner(nn.Linear):
        def learn(self, x):
            self.optimizer.zero_grad()
            self(x).square().mean().backward()
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.optimizer.step()
            return self(x)

    def work(model):
        model.optimizer = torch.optim.Adam(model.parameters(), 0.1)
        return [model.learn(torch.randn(6, 4)).tolist() for _ in range(3)]

    both(*pair(Learner(4, 2)), work)


@pytest.mark.parametrize("order", ["before", "after", "around", "inside", "within"])
def test_compiled_modules(order):
    plain = mlp(4, 512, 2)
    model = copy.deepcopy(plain)
    if order == "before":
        model.compile(backend="eager")
    fitted = koila.fit(torch.compile(model, backend="eager") if order == "inside" else model, 2**18)
    if order == "after":
        fitted.compile(backend="eager")
    outer = {"around": fitted, "within": nn.Sequential(fitted, nn.Identity())}.get(order)
    work = backward_of(torch.randn(400, 4))
    close(work(fitted if outer is None else torch.compile(outer, backend="eager")), work(plain))
    same_state(model, plain)
    assert fitted.plan.chunks > 1


@pytest.mark.parametrize("outside", [True, False])
def test_distributed_data_parallel(outside, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        plain = nn.Sequential(mlp(4, 512), nn.BatchNorm1d(512), mlp(512, 2))
        model, parallel = copy.deepcopy(plain), nn.parallel.DistributedDataParallel
        budget = koila.Budget("512KiB")
        wrapped = (
            parallel(koila.fit(model, budget)) if outside else koila.fit(parallel(model), budget)
        )
        for _ in range(3):
            work = backward_of(torch.randn(400, 4))
            close(work(wrapped), work(plain))
        same_state(model, plain)
        assert 2**18 < budget.peak_bytes <= 2**19
    finally:
        torch.distributed.destroy_process_group()


def test_lazy_needs_no_module():
    def work(model):
        x, y = torch.randn(5, 600, 4, requires_grad=True), torch.randint(2, (5, 600))
        given = koila.lazy(x, y, batch=1, budget=budget) if model is not plain else (x, y)
        loss = functional.cross_entropy(model(given[0]).sum(0), given[1][0])
        loss.backward()
        return loss, x.grad

    plain, budget = mlp(4, 512, 2), koila.Budget("512KiB")
    both(plain, copy.deepcopy(plain), work)
    assert 2**17 < budget.peak_bytes <= 2**19
