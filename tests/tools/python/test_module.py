"""A fitted module behaves as the original does."""

import copy
import dataclasses
import gc
import inspect
import io
import threading
from pathlib import Path

import koila
import pytest
import torch
from fitting import backward_of, both, close, mlp, pair, refused, same_state
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def normalised():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def test_it_shares_all_with_the_original():
    model = normalised()
    fitted = koila.fit(model)
    assert isinstance(fitted, nn.Sequential)
    assert fitted.original is model and fitted[1] == model[1] and vars(fitted[1]) is vars(model[1])
    assert inspect.signature(fitted.forward) == inspect.signature(model.forward)
    ours, theirs = fitted.state_dict(keep_vars=True), model.state_dict(keep_vars=True)
    assert list(ours) == list(theirs) and all(ours[key] is theirs[key] for key in ours)
    assert not fitted.eval().original.training


def test_a_slice_or_a_new_instance_has_the_plain_class():
    plain, fitted = pair(normalised())
    x = torch.randn(8, 4)
    assert type(fitted[:-1]) is nn.Sequential
    close(fitted[:-1](x), plain[:-1](x))
    close(type(fitted)(nn.Tanh())(x), x.tanh())


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"body": mlp(4, 512), "head": mlp(512, 2)})

    def encode(self, x):
        return self.parts.head(self.parts.body(x).tanh())

    def project(self, rows):
        return torch.randn(rows, 4) @ self.parts.body[0].weight.T

    def sample(self, rows):
        return self.parts["head"](self.parts["body"](torch.randn(rows, 4)))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.encode(torch.randn(400, 4)),
        lambda model: model.sample(400),
        lambda model: model.project(400),
        lambda model: next(model.parts.children()).forward(torch.randn(400, 4)),
        lambda model: (
            model.get_submodule("parts.body.0")(torch.randn(400, 4)) @ model.parts.head[0].weight.T
        ),
    ],
)
def test_every_method_and_submodule_runs_inside(call):
    plain, fitted = pair(Parts(), "256KiB")
    both(plain, fitted, lambda model: call(model).square().mean().backward())
    assert len(fitted.plans) == 1 and fitted.plan.chunks > 1
    assert type(call(fitted.original)) is torch.Tensor


def test_two_models_with_budgets_of_their_own_join_one_step():
    def work(student, teacher):
        x = torch.randn(600, 64)
        with torch.no_grad():
            shares = teacher(x).softmax(1)  # 2.3 MiB
        functional.cross_entropy(student(x), shares).backward()

    plain, fitted = zip(pair(mlp(64, 1000), "1MiB"), pair(mlp(64, 700, 1000), "5MiB"), strict=True)
    for models in (plain, fitted):
        torch.manual_seed(0)
        work(*models)
    same_state(fitted[0], plain[0])
    assert fitted[0].plans == fitted[1].plans and len(fitted[0].plans) == 1


def test_the_weights_count_once_in_every_mode():
    plain, fitted = pair(normalised())
    x = torch.randn(8, 4)
    held = set()
    for _ in range(2):
        for training in (True, False):
            both(plain.train(training), fitted.train(training), backward_of(x))
            for mode in (torch.no_grad, torch.inference_mode):
                with mode():
                    both(plain, fitted, lambda model: model(x.clone()))
            held.add(fitted.budget.held_bytes)
    assert len(held) == 1


def test_freezing_and_thawing():
    plain, fitted = pair(mlp(4, 6, 3))
    x = torch.randn(8, 4)
    for frozen in (True, False, True):
        for model in (plain, fitted):
            model.zero_grad()
            model[0].requires_grad_(not frozen)
        both(plain, fitted, backward_of(x))
    assert len(fitted.plans) == 2


class Scaled(nn.Module):
    """All of these are uniform, so a compiler that took them for constants would fold them."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("shift", torch.zeros(()))
        self.table = torch.ones(4, 4).T
        self.factor = 1.0

    def forward(self, x):
        return self.layer(x) @ self.table * self.frozen * self.factor + self.shift * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.frozen.mul_(3),
        lambda model: model.shift.add_(1),
        lambda model: setattr(model.layer.weight, "data", torch.eye(4)),
        lambda model: setattr(model, "unread", 7),
        lambda model: setattr(model, "factor", 0.5),
        lambda model: model.table[0].add_(1),
        lambda model: setattr(model, "shift", torch.tensor(5.0)),
        lambda model: setattr(model, "layer", nn.Linear(4, 4)),
    ],
)
def test_a_later_change_is_followed(change):
    plain, fitted = pair(Scaled())
    work = backward_of(torch.randn(8, 4))
    both(plain, fitted, work)
    both(plain, fitted, lambda model: (change(model), work(model))[1])


def test_casting_and_channels_last():
    plain, fitted = pair(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last))
    x = torch.randn(5, 3, 6, 6)
    both(plain, fitted, backward_of(x))
    held = fitted.budget.held_bytes
    with torch.no_grad():
        close(fitted(x), plain(x))
    assert fitted.budget.held_bytes == held
    both(plain.double(), fitted.double(), backward_of(x.double()))
    assert fitted.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("whole", [True, False])
def test_a_weight_on_the_memory_of_another(whole):
    def work(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            backward_of(torch.randn(5, 4))(model)
            optimizer.step()

    plain, model = pair(mlp(4, 6, 4))
    fitted = model if whole else nn.Sequential(*model[:2], koila.fit(model[2]))
    for each in (plain, model):
        each[2].weight = nn.Parameter(each[0].weight.data.t())
    both(plain, fitted, work)
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()
    for each in (plain, model):
        each[2].weight.data = torch.ones(6, 4).t()
    both(plain, fitted, work)


def test_a_transposed_buffer_is_written_where_it_is():
    def count(x):
        return x @ holder.total.add_(x[:2].T)

    holder, total, x = nn.Identity(), torch.zeros(2, 3), torch.randn(4, 3)
    holder.register_buffer("total", total.t())
    fitted = koila.fit(count)
    for calls in (1, 2):
        close(fitted(x), x @ x[:2].T * calls)
        close(total, x[:2] * calls)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(4, 256, 2)

    def forward(self, steps, mixing):
        return self.layers(torch.einsum("st,tbd->sbd", mixing, steps)).softmax(0)


def test_batch_axes():
    plain, fitted = pair(TimeFirst(), "512KiB", batch_axes={"steps": 1, "mixing": None})
    for size in (200, 150, 170):
        both(plain, fitted, backward_of(torch.randn(5, size, 4), torch.randn(5, 5)))
    assert len(fitted.plans) == 2 and fitted.plan.chunks > 1


class Running(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("earlier", torch.zeros(4))

    def forward(self, x):
        y, oldest = super().forward(x), self.earlier
        self.earlier, self.mean = self.mean, (self.mean + y.data.mean(0)) / 2
        return y - self.mean, oldest


def test_buffers_that_forward_assigns():
    def work(model):
        y, oldest = model(torch.randn(5, 4))
        y.square().sum().backward()
        return y, oldest

    plain, fitted = pair(Running())
    for _ in range(4):
        both(plain, fitted, work)
    assert len(fitted.plans) == 1


def test_tied_weights_and_a_layer_that_is_used_twice():
    model = mlp(4, 4, 4)
    model[2].weight = model[0].weight
    both(*pair(model.append(model[0])), backward_of(torch.randn(8, 4)))


@dataclasses.dataclass
class Answer:
    best: torch.return_types.topk
    extras: dict


class Structured(nn.Linear):
    def forward(self, batch, *, scale=1, mask=None):
        y = super().forward(batch["a"] + batch["b"][0] * 2) * scale
        return Answer(y.topk(2), {"mean": y.mean(), "fixed": y.detach(), "mask": mask})


def test_keywords_and_nested_values():
    plain, fitted = pair(Structured(4, 5))

    def work(model):
        x, y = torch.randn(2, 6, 4).unbind()
        answers = [model({"a": x, "b": [b]}, scale=k) for b, k in [(x, 2), (y, 2), (y, 3)]]
        sum(each.best.values.sum() + each.extras["mean"] for each in answers).backward()
        assert not answers[0].extras["fixed"].requires_grad
        return [(tuple(each.best), each.extras) for each in answers]

    both(plain, fitted, work)
    assert len(fitted.plans) == 1


class Parity(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[0] % 2 else 3)


def test_a_branch_on_a_size():
    plain, fitted = pair(Parity(4, 2))
    for size in (4, 6, 7, 9, 1, 8, 11, 10):
        both(plain, fitted, backward_of(torch.randn(size, 4)))
    assert len(fitted.plans) == 4  # a size of 1 has its own


def test_an_axis_that_varies_becomes_free():
    plain, fitted = pair(nn.Conv1d(2, 3, 3, padding=1))
    for length in (8, 9, 10, 20):
        both(plain, fitted, backward_of(torch.randn(4, 2, length)))
    assert len(fitted.plans) == 2


def test_a_criterion_gives_one_sweep():
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    plain, fitted = pair(mlp(4, 32, 1000), "1MiB", loss=criterion)
    x, y = torch.randn(600, 4), torch.randint(1000, (600,))  # the scores alone take 2.3 MiB
    wanted = criterion(plain(x), y)
    (wanted / 2).backward()
    for loss in (fitted(x, y), fitted(x, target=y)):
        close(loss, wanted)
        (loss / 4).backward()
    same_state(fitted, plain)
    *over_labels, over_model = fitted.plan.report()["sweeps"]
    assert over_model["chunks"] > 2 and all(sweep["chunks"] == 1 for sweep in over_labels)
    with torch.no_grad():
        close(fitted(x[:9]), plain(x[:9]))
    with refused("too little", kind=koila.BudgetError):
        fitted(x).tolist()


class WithLoss(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return {"loss": y.square().mean(), "y": y}


def test_a_gradient_beside_the_loss_is_never_lost():
    def work(model):
        output = model(torch.ones(3, 4))
        (output["loss"] + output["y"].sum()).backward()

    for options in ({}, {"loss": False}, {"outputs": []}):
        both(*pair(WithLoss(4, 2), **options), work)


def test_naming_the_loss_and_the_outputs():
    layer, x = nn.Linear(4, 2), torch.randn(5, 4)

    def function(x):
        return layer(x), layer(x).sum()

    y, loss = koila.fit(function, loss="output.1", outputs=[])(x)
    loss.backward()
    close(loss, layer(x).sum())
    with refused("'output.0' is not returned", kind=koila.Error):
        torch.relu(y).tolist()
    with refused("no scalar called 'total'", "output.1", kind=koila.Error):
        koila.fit(function, loss="total")(x)
    with refused("no output 'z'", kind=koila.Error):
        koila.fit(WithLoss(4, 2), outputs=["z"])(x)


def test_a_nearest_neighbour_search():
    def search(queries):
        return torch.cdist(queries, corpus).topk(3, largest=False)

    fitted = koila.fit(search, "1MiB")
    queries = torch.randn(500, 8)
    for _ in range(2):
        corpus = torch.randn(2000, 8)  # the distances take 3.8 MiB
        assert torch.equal(fitted(queries).indices, search(queries).indices)
    assert fitted.budget.peak_bytes <= 2**20 and len(fitted.plans) == 1


def test_a_function_trains_the_modules_and_tensors_that_it_reaches():
    def work(model, wrap):
        scale = torch.tensor(2.0, requires_grad=True)
        wrap(lambda x: (model(x) * scale).square().mean())(torch.ones(5, 4).cumsum(0)).backward()
        return scale.grad

    model = normalised()
    plain = copy.deepcopy(model)
    close(work(model, koila.fit), work(plain, lambda function: function))
    same_state(model, plain)


def test_a_fitted_submodule_in_a_plain_or_a_fitted_model():
    with pytest.warns(FutureWarning):
        upsample = nn.utils.weight_norm(nn.ConvTranspose1d(4, 4, 8, 4, 2))
    upsample.weight = upsample.weight.detach()  # or it could not be copied
    vocoder = nn.Sequential(upsample, nn.LeakyReLU(), nn.Conv1d(4, 1, 7, padding=3))
    model = nn.Sequential(nn.Conv1d(2, 4, 1), vocoder)
    plain = copy.deepcopy(model)
    model[1] = koila.fit(model[1])
    work = backward_of(torch.randn(3, 2, 16))
    both(plain, model, work)
    both(plain, koila.fit(model), work)
    assert len(model[1].plans) == 1


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second, self.reentrant = nn.Linear(4, 6), mlp(6, 6, 2), reentrant

    def forward(self, x):
        return checkpoint(self.second, self.first(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    both(*pair(Checkpointed(reentrant)), backward_of(torch.randn(8, 4)))


def test_hooks_of_parameters_and_of_the_module_fire_once_a_step():
    plain, fitted = pair(mlp(4, 512, 2), "256KiB")
    fired = []
    for model in (plain, fitted):
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    fitted[0].bias.register_post_accumulate_grad_hook(lambda _: fired.append("parameter"))
    fitted.register_forward_hook(lambda *_: fired.append("module"))
    for _ in range(2):
        both(plain, fitted, backward_of(torch.randn(400, 4)))
    assert fitted.plan.chunks > 1
    assert fired == ["module", "parameter"] * 2


def test_dropout_follows_the_seed_and_not_the_budget():
    model = nn.Sequential(nn.Linear(4, 512), nn.Dropout(), nn.Linear(512, 2))
    x = torch.randn(400, 4)
    results = []
    for fitted in (koila.fit(model, "256KiB"), koila.fit(model, "1GiB")):
        torch.manual_seed(3)
        results.append([fitted(x), fitted(x)])
    close(*results)
    assert not torch.allclose(*results[0])


def test_copies_are_fitted_and_have_weights_of_their_own():
    fitted, x = koila.fit(mlp(4, 3), "1GiB"), torch.randn(5, 4)
    wanted = fitted(x)
    torch.save(fitted, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(fitted), torch.load(file, weights_only=False)):
        close(other(x), wanted)
        assert other.plan is not None and other[0].weight is not fitted[0].weight


def test_threads_share_one_plan():
    plain, fitted = pair(mlp(4, 8, 3).requires_grad_(False))
    inputs, results = torch.randn(4, 5, 4), {}
    threads = [
        threading.Thread(target=lambda i=i: results.update({i: fitted(inputs[i])}), daemon=True)
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    close(results, dict(enumerate(plain(inputs))))
    assert len(fitted.plans) == 1


def test_auto_is_one_budget_and_a_dropped_module_leaves_it():
    first, second = koila.fit(mlp(4, 3)), koila.fit(mlp(4, 3))
    assert first.budget is second.budget
    backward_of(torch.randn(5, 4))(first)
    gc.collect()
    before = first.budget.held_bytes
    backward_of(torch.randn(5, 4))(second)
    assert first.budget.held_bytes > before
    del second
    gc.collect()
    assert first.budget.held_bytes == before


def test_the_weights_are_never_copied():
    def peak_bytes():
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    koila.fit(mlp(4, 3))(torch.randn(5, 4)).tolist()  # this imports all that it needs
    table = nn.Embedding(2**16, 1024).requires_grad_(False)
    tokens = torch.randint(2**16, (5,))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_bytes()
    close(koila.fit(table)(tokens), functional.embedding(tokens, table.weight))
    assert peak_bytes() - before < table.weight.nbytes / 4


def test_the_plan_shows_itself():
    fitted = koila.fit(mlp(4, 512, 2), "256KiB")
    assert fitted.plan is None
    fitted(torch.randn(400, 4))
    assert "256 KiB" in repr(fitted.plan) and "chunks of up to" in repr(fitted.plan)
    assert fitted.plan.report()["budget_bytes"] == 2**18
    assert "/0/addmm" in fitted.plan.html()
    assert fitted.plan._repr_html_().count("<") == 2  # the page is inside one attribute
