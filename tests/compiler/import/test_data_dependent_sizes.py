"""Rows whose number depends on the data, up to a detector's non-maximum suppression."""

import pytest
import torch
from import_client import RefusalError
from test_model_families import Detector
from torch import nn
from torch_formats import assert_near, check_step, save
from torchvision.ops import nms


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        rows = self.layer(x)[x[:, 0] > 0]
        ranked = rows[rows[:, 1].argsort(descending=True)]
        fewer = ranked[ranked[:, 2] > -0.2][:4]
        written = torch.zeros_like(rows[:, 0])
        written[rows[:, 0] > 0] = rows[:, 1][rows[:, 0] > 0].exp()
        loss = (
            written.sin().sum()
            + ranked.cumsum(0).sin().sum()
            + fewer.square().sum()
            + rows[1:-1].sum()
        )
        return {"loss": loss, "rows": rows, "columns": ranked.t(), "fewer": fewer.flatten()}


class RunningMaximum(Rows):
    def forward(self, x):
        best, places = self.layer(x)[x[:, 0] > 0].cummax(0)
        return {"loss": (best.sin() * places).sum()}


def test_a_scan_runs_along_selected_rows(koila, tmp_path):
    torch.manual_seed(0)
    module = RunningMaximum()
    path = save(module, {"x": torch.randn(9, 3)}, "trace", tmp_path)
    check_step(koila, path, module, {"x": torch.randn(20, 3)}, chunk=7)


@pytest.mark.parametrize("way", ["onnx", "trace", "pt2"])
def test_selected_rows_are_sorted_sliced_and_returned(koila, tmp_path, way):
    torch.manual_seed(0)
    module = Rows()
    path = save(module, {"x": torch.randn(9, 3)}, way, tmp_path)
    for shift in (0, 9, -1, -9):  # some rows, all, few and none
        check_step(koila, path, module, {"x": torch.randn(20, 3) + shift}, chunk=7)


class Logarithms(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        chosen = h[x > 0]
        return {"loss": h.sum() + (x[x > 0].log() * chosen * self.bias[0]).sum()}


def test_an_empty_selection_gives_no_nan(koila, tmp_path):
    torch.manual_seed(0)
    module = Logarithms(3, 3)
    path = save(module, {"x": torch.randn(9, 3)}, "trace", tmp_path)
    check_step(koila, path, module, {"x": -torch.rand(9, 3)}, grad_inputs=["x"])


class Padded(nn.Linear):
    def forward(self, x, labels):
        logits, real = super().forward(x), labels >= 0
        loss = nn.functional.cross_entropy(logits[real], labels[real], reduction="sum")
        share = torch.div(6, labels[real] + 1, rounding_mode="floor").sum()
        return {"loss": loss + logits.sum() * (1 + share)}


def test_padding_is_no_bad_index_or_divisor_in_an_empty_selection(koila, tmp_path):
    torch.manual_seed(0)
    module, x = Padded(3, 3), torch.randn(9, 3)
    labels = torch.arange(9) % 4 - 1
    path = save(module, {"x": x, "labels": labels}, "trace", tmp_path)
    for given in (labels, torch.full((9,), -1)):
        check_step(koila, path, module, {"x": x, "labels": given})


class Suppressing(Detector):
    """Beside its losses, it gives the best boxes of the batch."""

    def __init__(self, best=lambda scores, kept: kept[:10]):
        super().__init__()
        self.best = best

    def forward(self, x, centres, labels):
        outputs = super().forward(x, centres, labels)
        scores, offsets = self.net(x).flatten(2).transpose(1, 2).split([3, 2], 2)
        middles = (self.anchors + offsets / 9).flatten(0, 1)
        scores = scores.amax(2).flatten().sigmoid()
        likely = scores > 0.6
        boxes, scores = torch.cat([middles - 0.2, middles + 0.2], 1)[likely], scores[likely]
        kept = self.best(scores, nms(boxes, scores, 0.3))
        return outputs | {"found": boxes[kept], "scores": scores[kept]}


@pytest.mark.parametrize("way", ["onnx", "trace", "pt2"])
def test_a_detector_gives_its_losses_and_its_boxes(koila, tmp_path, way):
    torch.manual_seed(0)
    module = Suppressing()
    path = save(module, module.batch(5), way, tmp_path)
    for size in (2 if way == "pt2" else 1, 7):  # Dim.AUTO starts at 2
        inputs = module.batch(size)
        step = check_step(koila, path, module, inputs, chunk=3, example="")
        assert 1 < len(step.tensors["output/found"]) <= 10
    found = koila.run(path, inputs, inference=True).tensors
    assert set(found) == {f"output/{name}" for name in module(**inputs)}
    assert_near("found", found["output/found"], module(**inputs)["found"].detach())


def test_boxes_that_cannot_be_made_leave_the_losses(koila, tmp_path):
    torch.manual_seed(0)
    module = Suppressing(lambda scores, kept: kept[scores[kept].topk(2).indices])
    inputs = module.batch(5)
    path = save(module, inputs, "onnx", tmp_path)
    step = koila.run(path, inputs)
    assert_near("loss", step.tensors["loss"], module(**inputs)["loss"].detach())
    assert any("left out the outputs found, scores" in note for note in step.notes)


class Positives(nn.Linear):
    def forward(self, x):
        return {"rows": super().forward(x)[x[:, 0] > 0]}


def test_no_loss_is_appended_to_spare_rows(koila, tmp_path):
    inputs = {"x": torch.randn(9, 3)}
    with pytest.raises(RefusalError, match="a loss cannot be appended"):
        koila.run(save(Positives(3, 3), inputs, "trace", tmp_path), inputs, loss="mse")
