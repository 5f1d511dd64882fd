"""What PyTorch's files mean, and what is said of those that are not models."""

import zipfile

import pytest
import torch
from import_client import RefusalError
from safetensors.torch import save_file
from torch import nn
from torch_formats import check_step, save


class Model(nn.Module):
    def __init__(self, work=lambda self, h: h):
        super().__init__()
        self.first, self.second, self.work = nn.Linear(4, 4), nn.Linear(4, 4), work
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        return {"loss": self.second(self.work(self, self.first(x))).square().mean()}


class Stateful(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return self.training

    @torch.jit.export
    def __setstate__(self, state: bool):
        self.training = state


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return {"x": torch.randn(5, 4)}


def write_zip(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)


def export_compressed(path):
    with zipfile.ZipFile(save(Model(), {"x": torch.randn(5, 4)}, "pt2", path.parent)) as archive:
        write_zip(path, {name: archive.read(name) for name in archive.namelist()})


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path: torch.save(nn.Linear(2, 2).state_dict(), path), "state_dict"),
        (
            lambda path: torch.save(
                {"a": torch.ones(1)}, path, _use_new_zipfile_serialization=False
            ),
            "state_dict",
        ),
        (lambda path: torch.save(nn.Linear(2, 2), path), "pickled module"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "safetensors"),
        (lambda path: write_zip(path, {"config.json": "{}"}), "not one of PyTorch's models"),
        (lambda path: write_zip(path, {"model/config.json": "{}"}), "not one of PyTorch's models"),
        (export_compressed, "is compressed"),
        (lambda path: torch.jit.script(Stateful()).save(path), "__setstate__"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(koila, tmp_path, inputs, write, words):
    write(tmp_path / "model.onnx")
    with pytest.raises(RefusalError, match=words):
        koila.run(tmp_path / "model.onnx", inputs)


@pytest.mark.parametrize("way", ["trace", "pt2"])
class TestEachWay:
    def test_a_file_that_is_cut_short(self, koila, tmp_path, inputs, way):
        path = save(Model(), inputs, way, tmp_path)
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(RefusalError, match="cut short"):
            koila.run(path, inputs)

    def test_unsupported_operators_are_listed_together(self, koila, tmp_path, inputs, way):
        path = save(
            Model(lambda _, h: torch.poisson(h.abs()) + torch.multinomial(h.abs(), 1)),
            inputs,
            way,
            tmp_path,
        )
        with pytest.raises(RefusalError, match="aten::multinomial, aten::poisson"):
            koila.run(path, inputs)

    def test_ties_and_frozen_weights_need_no_example(self, koila, tmp_path, inputs, way):
        module = Model()
        module.second.weight = module.first.weight
        module.first.bias.requires_grad_(False)
        step = check_step(koila, save(module, inputs, way, tmp_path), module, inputs, example="")
        assert len([name for name in step.tensors if name.startswith("grad/")]) == 2

    @pytest.mark.parametrize("view", [lambda w: w, torch.t])
    def test_parameters_on_one_storage_are_not_tied(self, koila, tmp_path, inputs, way, view):
        module = Model()
        module.second.weight = nn.Parameter(view(module.first.weight.data))
        if way == "trace":
            torch.jit.trace(module, inputs["x"], strict=False).save(tmp_path / "model")
        else:
            torch.export.save(torch.export.export(module, (inputs["x"],)), tmp_path / "model.pt2")
        (path,) = tmp_path.iterdir()
        with pytest.raises(RefusalError, match="shares its memory"):
            koila.run(path, inputs)
        check_step(koila, path, module, inputs, as_exported=True)

    def test_a_buffer_that_is_written_is_state(self, koila, tmp_path, inputs, way):
        def work(self, h):
            self.average.mul_(0.5).add_(h.detach().mean(0))
            return h - self.average

        module = Model(work)
        step = check_step(koila, save(module, inputs, way, tmp_path), module, inputs, chunk=2)
        module(**inputs)
        torch.testing.assert_close(step.tensors["state/average"], module.average)

    def test_a_write_that_may_reach_another_tensor(self, koila, tmp_path, inputs, way):
        def work(self, h):
            h.t().reshape(-1).zero_()
            return h

        with pytest.raises(RefusalError, match="may have changed in place"):
            koila.run(save(Model(work), inputs, way, tmp_path), inputs)

    def test_selected_rows_cannot_be_normalised(self, koila, tmp_path, inputs, way):
        path = save(Model(lambda _, h: h[h[:, 0] > 0].softmax(0)), inputs, way, tmp_path)
        with pytest.raises(RefusalError, match=r"softmax.*depends on the data"):
            koila.run(path, inputs)


@pytest.mark.parametrize(
    "write",
    [
        lambda average, h: average.lerp_(h.mean(0), 0.5),
        lambda average, h: torch.mul(h.mean(0), 2, out=average),
    ],
)
def test_a_buffer_written_under_no_grad_has_no_gradient(koila, tmp_path, inputs, write):
    def work(self, h):
        with torch.no_grad():
            write(self.average, h)
        return h * self.average

    module = Model(work)
    step = check_step(koila, save(module, inputs, "pt2", tmp_path), module, inputs)
    module(**inputs)
    torch.testing.assert_close(step.tensors["state/average"], module.average)


def test_no_grad_is_kept_in_an_exported_program(koila, tmp_path, inputs):
    def work(self, h):
        with torch.no_grad():
            scale = h.exp()
        return h * scale

    module = Model(work)
    check_step(koila, save(module, inputs, "pt2", tmp_path), module, inputs)


class Scored(nn.Linear):
    def __init__(self, score):
        super().__init__(4, 6)
        self.score = score

    def forward(self, x):
        return {"loss": self.score(super().forward(x).sin())}


BAKED = {
    "sum": lambda h: h.sum() / len(h),
    "elements": lambda h: h.sum() / (6 * len(h)),
    "each": lambda h: (h / len(h)).mean(),
    "rows": lambda h: h.view(len(h), -1).mean(1).square().mean(),
}


@pytest.mark.parametrize("score", BAKED.values(), ids=BAKED)
def test_a_trace_that_may_hold_its_batch_size_keeps_it(koila, tmp_path, inputs, score):
    module = Scored(score)
    path = save(module, inputs, "trace", tmp_path)
    assert check_step(koila, path, module, inputs, example="", chunk=2).chunks == 3
    with pytest.raises(RefusalError, match="only for its batch of 5"):
        koila.run(path, {"x": torch.randn(10, 4)})


def test_a_trace_that_asks_for_its_batch_size_is_free(koila, tmp_path, inputs):
    module = Scored(lambda h: (h * 0.1).sum() / h.size(0) / 3)
    check_step(koila, save(module, inputs, "trace", tmp_path), module, {"x": torch.randn(10, 4)})


@pytest.mark.parametrize("exported", [1, 5])
@pytest.mark.parametrize(
    "score", [BAKED["sum"], BAKED["each"], lambda h: h.mean() + 0.3 / len(h) * h.square().mean()]
)
def test_a_fixed_onnx_file_keeps_a_batch_that_its_loss_may_hold(koila, tmp_path, score, exported):
    module, own = Scored(score), {"x": torch.randn(exported, 4)}
    path = save(module, own, "onnx", tmp_path, free_axes=0)
    assert max(check_step(koila, path, module, own, chunk=1).chunks, 1) == exported
    with pytest.raises(RefusalError, match="cannot be freed"):
        koila.run(path, {"x": torch.randn(10, 4)})


def test_an_exported_program_runs_only_at_its_sizes(koila, tmp_path, inputs):
    module, path = Scored(torch.mean), tmp_path / "model.pt2"
    half = torch.export.Dim("half", min=2, max=4)
    for free, exported, fitting, others in [
        (None, 5, 5, [4]),
        (torch.export.Dim.DYNAMIC, 5, 2, [1]),
        (torch.export.Dim("n", max=6), 5, 1, [7]),
        (2 * half + 1, 5, 9, [3, 6, 11]),
    ]:
        example = (torch.randn(exported, 4),)
        torch.export.save(torch.export.export(module, example, dynamic_shapes=[{0: free}]), path)
        step = check_step(koila, path, module, {"x": torch.randn(fitting, 4)}, chunk=1)
        assert step.chunks == fitting
        for size in others:
            with pytest.raises(RefusalError, match="export"):
                koila.run(path, {"x": torch.randn(size, 4)})


class Nested(nn.Linear):
    def forward(self, batch):
        h = super().forward(batch["X"])
        return (h.sin() if (h.shape[0] % 3 == 0) | (h.shape[0] > 9) else h.cos()).mean()


def test_an_assumption_about_a_nested_input_is_checked(koila, tmp_path):
    module, path = Nested(4, 4), tmp_path / "model.pt2"
    free = [{"X": {0: torch.export.Dim.AUTO}}]
    program = torch.export.export(module, ({"X": torch.randn(7, 4)},), dynamic_shapes=free)
    torch.export.save(program, path)
    x = torch.randn(8, 4)
    torch.testing.assert_close(koila.run(path, {"batch_x": x}).tensors["loss"], module({"X": x}))
    for size in (6, 10):
        with pytest.raises(RefusalError, match="does not hold at these sizes"):
            koila.run(path, {"batch_x": torch.randn(size, 4)})


def test_a_write_under_no_grad_leaves_the_gradient_as_it_was(koila, tmp_path, inputs):
    def work(self, h):
        with torch.no_grad():
            h.clamp_(-0.2, 0.2)
            self.average.lerp_(h.mean(0), 0.5)
        return h - self.average

    module = Model(work)
    check_step(koila, save(module, inputs, "pt2", tmp_path), module, inputs)


def test_what_the_exporter_assumed_of_sizes_is_checked(koila, tmp_path):
    module = Model(lambda _, h: h.sin() if h.shape[0] % 3 == 0 else h.cos())
    for exported, fitting, other in [(6, 9, 7), (7, 8, 9)]:
        path = save(module, {"x": torch.randn(exported, 4)}, "pt2", tmp_path)
        check_step(koila, path, module, {"x": torch.randn(fitting, 4)})
        with pytest.raises(RefusalError, match="the exporter's assumption"):
            koila.run(path, {"x": torch.randn(other, 4)})


def test_a_frozen_module_runs(koila, tmp_path, inputs):
    module = Model().eval()
    traced = torch.jit.trace(module, inputs["x"], strict=False)
    torch.jit.freeze(traced).save(tmp_path / "frozen.pt")
    step = koila.run(tmp_path / "frozen.pt", inputs, inference=True)
    torch.testing.assert_close(step.tensors["output/loss"], module(**inputs)["loss"])
    with pytest.raises(RefusalError, match="nothing can train"):
        koila.run(tmp_path / "frozen.pt", inputs)


class Placed(nn.Linear):
    def forward(self, x):
        steps = torch.arange(4, device="cuda:1") + torch.ones(4, device="cuda")
        return {"loss": (torch.nn.functional.linear(x.to("cuda"), self.weight) * steps).mean()}


def test_a_device_in_the_file_is_ignored(koila, tmp_path, inputs):
    module = Placed(4, 4)
    step = koila.run(save(module, inputs, "script", tmp_path), inputs)
    wanted = (inputs["x"] @ module.weight.t() * (torch.arange(4) + 1)).mean()
    torch.testing.assert_close(step.tensors["loss"], wanted)


def test_batchnorm_does_not_hold_a_batch_of_one(koila, tmp_path):
    torch.manual_seed(0)
    module = Model(lambda self, h: self.norm(h))
    module.norm = nn.BatchNorm1d(3)
    path = save(module, {"x": torch.randn(1, 3, 4)}, "onnx", tmp_path, free_axes=0)
    check_step(koila, path, module, {"x": torch.randn(6, 3, 4)})


@pytest.mark.parametrize("work", [lambda _, h: h - h.mean(), lambda _, h: h + torch.randn(1, 4)])
def test_a_batch_of_one_stays_where_samples_would_share(koila, tmp_path, inputs, work):
    path = save(Model(work), {"x": inputs["x"][:1]}, "onnx", tmp_path, free_axes=0)
    with pytest.raises(RefusalError, match="cannot be freed"):
        koila.run(path, inputs)
