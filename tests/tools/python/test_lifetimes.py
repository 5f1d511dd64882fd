"""A deferred tensor gives the value that PyTorch would have given, however late, or raises."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import koila
import numpy
import pytest
import torch
from fitting import Doing, backward_of, both, close, gradients, mlp, pair, refused
from torch import nn

WRITES = {
    "in place": lambda t: t.detach().mul_(2),
    "by a method": lambda t: torch.no_grad()(lambda: t.mul_(2))(),
    "through data": lambda t: t.data.mul_(2),
    "through numpy": lambda t: numpy.negative(t.data.numpy(), out=t.data.numpy()),
    "of data": lambda t: setattr(t, "data", t.data * 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["input", "weight"])
def test_a_write_before_the_read_is_never_seen(write, target):
    plain, fitted = pair(mlp(4, 4, 2))
    x = torch.randn(6, 4)
    wanted, y = plain(x), fitted(x)
    WRITES[write](x if target == "input" else fitted[0].weight)
    close(y, wanted)


def test_a_write_that_nothing_told_of_raises():
    fitted, x = koila.fit(mlp(4, 4, 2)), torch.randn(6, 4)
    weights, y = fitted.state_dict(), fitted(x)
    weights["0.weight"].mul_(2)
    with refused("has changed since", kind=koila.Error):
        y.tolist()


ALIASES = {
    "data": lambda t: t.data,
    "a row of data": lambda t: t.data[1],
    "numpy": lambda t: t.detach().numpy(),
    "detached": lambda t: t.detach(),
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("target", ["input", "weight", "frozen weight", "buffer"])
def test_a_write_through_an_earlier_alias_is_never_seen(alias, target):
    plain, fitted = pair(Doing(lambda self, y: y @ self.queue))
    for model in (plain, fitted):
        model.layer.weight.requires_grad_(target != "frozen weight")
    x = torch.randn(6, 4)
    tensor = {"input": x, "buffer": fitted.queue}.get(target, fitted.layer.weight)
    earlier = ALIASES[alias](tensor)
    both(plain, fitted, backward_of(x))  # the alias alone changes nothing

    wanted, loss = plain(x).square().sum(), fitted(x).square().sum()
    (earlier.data if alias == "detached" else earlier)[0] += 1
    if (alias, target) in (("numpy", "input"), ("numpy", "buffer")):  # small, so it was copied
        close(loss, wanted)
    else:
        with refused("has changed since", kind=koila.Error):
            loss.backward()
        close(gradients(fitted), gradients(plain))


def test_a_weight_on_a_numpy_array_is_not_written_unseen():
    array, layer = numpy.ones((4, 4), numpy.float32), nn.Linear(4, 4)
    layer.weight = nn.Parameter(torch.from_numpy(array))
    loss = koila.fit(layer)(torch.randn(6, 4)).square().sum()
    array *= 2
    with refused("has changed since", kind=koila.Error):
        loss.backward()
    assert layer.bias.grad is None


def test_weights_with_no_alias_are_not_read_for_a_checksum(tmp_path, monkeypatch):
    torch.save(mlp(4, 8, 2).state_dict(), tmp_path / "weights")
    mapped = mlp(4, 8, 2).requires_grad_(False)
    mapped.load_state_dict(torch.load(tmp_path / "weights", mmap=True), assign=True)
    fitted = koila.fit(nn.Sequential(mlp(4, 8, 4), mapped))
    optimizer = torch.optim.SGD(fitted[0].parameters(), lr=0.1)
    read = set()
    monkeypatch.setattr(koila._core, "checksum", lambda tensor: str(read.add(tensor.data_ptr())))
    for _ in range(2):
        fitted(torch.randn(6, 4)).square().sum().backward()
        optimizer.step()
    assert read.isdisjoint(weight.data_ptr() for weight in fitted.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_staging_buffer_is_filled_again(mode):
    plain, fitted = pair(mlp(4, 1000), "2MiB")
    with mode():
        data = torch.randn(2000, 4)
        wanted, large = plain(data[:500]), fitted(data[:500])
        data.zero_()
        if mode is torch.no_grad:
            close(large.square().mean(), wanted.square().mean())
        else:
            with refused("has changed since", kind=koila.Error):
                large.square().mean().item()


def test_a_result_is_written_while_another_waits_for_it():
    plain, fitted = pair(nn.Sequential(mlp(4, 4), mlp(4, 1000)), "2MiB")

    def work(model):
        with torch.no_grad():
            hidden = model[0](torch.randn(500, 4))
            large = model[1](hidden)
            hidden[:, 0].zero_()
            return large.square().mean()

    both(plain, fitted, work)


def average(self, y):
    self.memory.data.mul_(0.9).add_(y.detach().mean(0))
    self.queue[2:, :2] = y.detach()[:2, :2] + self.queue[:2, :2]
    return y


@pytest.mark.parametrize(
    "read",
    [
        lambda model, before: model.memory.tolist(),
        lambda model, before: model.memory.zero_().tolist(),
        lambda model, before: torch.asarray(model.queue, copy=True),
        lambda model, before: [each.clone() for each in before],
    ],
)
@pytest.mark.parametrize("aliased", [False, True])
def test_a_write_is_seen_through_every_alias(read, aliased):
    def work(model):
        before = [model.queue[3]] if aliased else []
        y = model(torch.randn(6, 4))
        seen = read(model, before)
        y.sum().backward()
        return seen, model.memory

    both(*pair(Doing(average)), work)


def test_a_write_from_outside_is_seen_through_every_alias():
    def work(model):
        total, copied = torch.zeros(2), torch.zeros(6, 2)
        first, y = total[0], model(torch.randn(6, 4))
        total += y.detach().sum()
        copied.detach().copy_(y.detach())
        return first.item(), copied.tolist()

    both(*pair(mlp(4, 2)), work)


def test_a_backward_pass_on_another_thread_ends_the_step():
    """That is where a GPU's runs, unless the loss's own `backward` starts it."""
    plain, fitted = pair(nn.Sequential(mlp(4, 4), nn.BatchNorm1d(4)))
    x = torch.randn(6, 4)
    loss = fitted(x).sin().sum()
    with ThreadPoolExecutor() as pool:
        pool.submit(torch.autograd.backward, loss).result()
    plain(x).sin().sum().backward()
    close(loss, plain(x).sin().sum())
    assert len(fitted.plans) == 1


@pytest.mark.parametrize("rows", [6, 100_000])
def test_an_array_that_is_filled_again(rows):
    plain, fitted = pair(mlp(4, 4, 2))
    array = numpy.ones((rows, 4), numpy.float32)
    x = torch.from_numpy(array)
    wanted, first = plain(x), fitted(x)
    array += 1
    close(fitted(x), plain(x))
    if rows == 6:
        close(first, wanted)
    else:
        with refused("has changed since", kind=koila.Error):
            first.tolist()


@pytest.mark.parametrize("fused", [False, True])
def test_results_outlive_the_step_where_they_fit(fused):
    plain, fitted = pair(mlp(4, 8, 1000), "1MiB")
    optimizer = torch.optim.Adam(fitted.parameters(), fused=fused)
    x = torch.randn(600, 4)
    wanted, large = plain(x), fitted(x)  # 2.3 MiB
    small = large[:, 0].detach()
    large.square().mean().backward()
    close(large.argmax(1), wanted.argmax(1))
    optimizer.step()
    assert type(small) is torch.Tensor
    close(small, wanted[:, 0])
    with refused("too large to keep", kind=koila.Error):
        large.sum().item()
    fitted(x).sum().backward()


def test_statistics_are_current_with_no_backward_pass():
    def work(model):
        for _ in range(40):
            model(torch.randn(2000, 4))
        return model[1].running_var.tolist()

    plain, fitted = pair(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "512KiB")
    both(plain, fitted, work)


@pytest.mark.parametrize("gradients", [False, True])
def test_a_running_sum_does_not_hold_every_batch(gradients):
    def work(model):
        right = 0
        with torch.set_grad_enabled(gradients):
            for _ in range(40):  # the batches take 1.2 MiB
                right = right + (model(torch.randn(2000, 4)).argmax(1) == 0).sum()
        return right

    both(*pair(mlp(4, 8, 3), "512KiB"), work)


def test_nothing_piles_up():
    def objects():
        gc.collect()
        return len(gc.get_objects())

    def train(steps):
        for _ in range(steps):
            loss = fitted(torch.randn(8, 4)).square().mean()
            loss.item()
            loss.backward()
            optimizer.step()

    fitted = koila.fit(nn.Sequential(mlp(4, 4), nn.BatchNorm1d(4), nn.Dropout(), mlp(4, 2)))
    optimizer = torch.optim.SGD(fitted.parameters(), lr=0.01)
    train(10)
    before = objects()
    train(200)
    assert objects() - before < 100


def random_view(generator, x):
    dim = generator.randrange(x.dim())
    size = x.shape[dim]
    views = [
        lambda: x.transpose(dim, -1),
        lambda: x.narrow(
            dim, start := generator.randrange(size), generator.randint(1, size - start)
        ),
        lambda: x[..., :: generator.randint(1, 3)],
        lambda: x.select(dim, size - 1).unsqueeze(0),
        lambda: x.view(-1) if x.is_contiguous() else x.detach(),
        lambda: x.unflatten(dim, (2, -1)) if size % 2 == 0 else x.unsqueeze(dim),
        lambda: x.diagonal(0, 0, -1) if x.dim() > 1 else x,
    ]
    return generator.choice(views)()


@pytest.mark.parametrize("seed", range(12))
def test_writes_through_views(seed):
    def shuffle(x, buffer):
        generator, tensors = random.Random(seed), [x * 1, (x * 2).mT.contiguous().mT, buffer]
        for _ in range(8):
            tensors.append(random_view(generator, generator.choice(tensors)))
            target, source = generator.choice(tensors), generator.choice(tensors).sum()
            on_buffer = target is buffer or target._base is buffer or not target.requires_grad
            target.mul_(0.5).add_(source.detach() if on_buffer else source, alpha=0.01)
        return sum((each * torch.arange(each.shape[-1])).sum() for each in tensors)

    results = []
    for function in (shuffle, koila.fit(shuffle)):
        x, buffer = torch.arange(48.0).view(2, 4, 6).requires_grad_(), torch.ones(4, 6)
        (total := function(x, buffer)).backward()
        results.append((total, x.grad, buffer))
    close(*results)
