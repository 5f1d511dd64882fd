"""What PyTorch's ONNX exporters change of a module is repaired, or refused with a way out."""

import subprocess

import onnx
import pytest
import torch
import torch.nn.functional as F
from import_client import SERVER, RefusalError
from safetensors.torch import load_file, save_file
from torch import nn
from torch_formats import assert_near, check_step, save


class Model(nn.Module):
    """`work` stands between two layers, and may use any of `parts`."""

    def __init__(self, work=lambda self, h: h, **parts):
        super().__init__()
        self.first, self.last, self.work = nn.Linear(4, 4), nn.Linear(4, 4), work
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, x):
        return {"loss": self.last(self.work(self, self.first(x))).sin().mean()}


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    return {"x": torch.randn(5, 3, 4)}


def trained(step):
    return {name.removeprefix("grad/") for name in step.tensors if name.startswith("grad/")}


def test_merged_dropped_and_transposed_parameters_are_restored(koila, tmp_path, inputs):
    def work(self, h):
        h = self.wide(self.norm(self.conv(self.one(h)).sin()) * self.gain)
        return self.flat(self.two(h).mean(1))

    module = Model(
        work,
        one=nn.LayerNorm(4),
        two=nn.LayerNorm(4),
        conv=nn.Conv1d(3, 4, 1),
        norm=nn.BatchNorm1d(4, momentum=0.3),
        gain=nn.Parameter(torch.ones(4)),
        wide=nn.Linear(4, 4),
        flat=nn.Linear(4, 4),
    )
    module.wide.load_state_dict(module.first.state_dict())
    nn.init.zeros_(module.conv.bias)
    nn.init.zeros_(module.flat.bias)
    step = check_step(koila, save(module, inputs, "optimised", tmp_path), module, inputs, chunk=2)
    assert trained(step) == set(dict(module.named_parameters()))
    assert "state/norm.running_var" in step.tensors


def test_batchnorm_without_weights_does_not_read_its_statistics_for_them(koila, tmp_path, inputs):
    """The optimiser merges its ones and zeros with the fresh statistics, which then change."""
    module = Model(lambda self, h: self.norm(h.sin()), norm=nn.BatchNorm1d(3, affine=False))
    path = save(module, inputs, "optimised", tmp_path)
    model = onnx.load(path)
    (norm,) = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    assert norm.input[1] == norm.input[4]
    first = check_step(koila, path, module, inputs)
    batch = tmp_path / "batch.safetensors"
    save_file(inputs, batch)
    plan, out = tmp_path / "plan.json", tmp_path / "out.safetensors"
    for command in (
        ["koilac", path, "--device", "cpu", "--budget", "64MiB", "-o", plan],
        ["koila", "run", plan, "--inputs", batch, "--out", out, "--steps", "3"],
    ):
        subprocess.run([SERVER.parent / command[0], *command[1:]], check=True)
    assert_near("loss", load_file(out)["loss"], first.tensors["loss"])


def test_a_constant_output_does_not_hide_the_optimiser(koila, tmp_path, inputs):
    class WithConstant(Model):
        def forward(self, x):
            return super().forward(x) | {"zero": torch.scalar_tensor(0.0)}

    module = WithConstant()
    module.last.load_state_dict(module.first.state_dict())
    step = check_step(koila, save(module, inputs, "optimised", tmp_path), module, inputs)
    assert trained(step) == set(dict(module.named_parameters()))


def test_a_folded_parameter_is_refused_only_if_it_would_train(koila, tmp_path, inputs):
    module = Model(lambda self, h: h * self.scale.exp(), scale=nn.Parameter(torch.tensor(0.7)))
    path = save(module, inputs, "optimised", tmp_path)
    with pytest.raises(RefusalError, match=r"parameters 'scale'.*optimize=False"):
        koila.run(path, inputs)
    served = koila.run(path, inputs, inference=True)
    assert_near("loss", served.tensors["output/loss"], module(**inputs)["loss"].detach())
    module.scale.requires_grad_(False)
    check_step(koila, path, module, inputs, train=["first.*", "last.*"])
    assert len(trained(check_step(koila, path, module, inputs, as_exported=True))) == 5


@pytest.mark.parametrize("way", ["optimised", "folded"])
def test_folded_batchnorm_needs_the_flag(koila, tmp_path, inputs, way):
    module = Model(
        lambda self, h: self.norm(self.conv(h)), conv=nn.Conv1d(3, 3, 1), norm=nn.BatchNorm1d(3)
    ).eval()
    path = save(module, inputs, way, tmp_path)
    for options in ({}, {"batchnorm": "batch"}):
        with pytest.raises(RefusalError, match=r"folded BatchNorm.*--batchnorm frozen"):
            koila.run(path, inputs, **options)
    step = koila.run(path, inputs, batchnorm="frozen")
    assert_near("loss", step.tensors["loss"], module(**inputs)["loss"].detach())
    assert len(trained(step)) == 6


def test_batchnorm_with_unused_statistics_needs_the_flag(koila, tmp_path, inputs):
    module = Model(lambda self, h: self.norm(h), norm=nn.BatchNorm1d(3)).eval()
    path = save(module, inputs, "onnx", tmp_path)
    with pytest.raises(RefusalError, match="--batchnorm batch or --batchnorm frozen"):
        koila.run(path, inputs)
    check_step(koila, path, module, inputs, batchnorm="frozen")
    check_step(koila, path, module.train(), inputs, batchnorm="batch")


def test_what_the_legacy_exporter_computed_must_be_named(koila, tmp_path, inputs):
    module = Model(lambda self, h: h * (1 + self.gain), gain=nn.Parameter(torch.randn(4))).eval()
    path = save(module, inputs, "folded", tmp_path)
    with pytest.raises(RefusalError, match=r"computed 'onnx::Mul_\d+'.*do_constant_folding=False"):
        koila.run(path, inputs)
    assert len(trained(koila.run(path, inputs, freeze=["onnx::Mul_*"]))) == 4


@pytest.mark.parametrize("way", ["dynamo", "optimised"])
def test_detach_is_kept(koila, tmp_path, inputs, way):
    module = Model(lambda self, h: h.detach().sigmoid() * (h.cos() - h.detach()) + (h / h.detach()))
    check_step(koila, save(module, inputs, way, tmp_path), module, inputs)


@pytest.mark.parametrize(
    "work",
    [lambda _, h: h * h.detach().clone(), lambda _, h: h.sin() * h.detach().sin()],
    ids=["behind a copy", "merged with its twin"],
)
def test_a_detach_that_the_optimiser_hid_is_refused(koila, tmp_path, inputs, work):
    module = Model(work)
    path = save(module, inputs, "optimised", tmp_path)
    with pytest.raises(RefusalError, match=r"detach.*optimize=False"):
        koila.run(path, inputs)
    module.first.requires_grad_(False)
    check_step(koila, path, module, inputs, freeze=["first.*"])


def test_no_grad_is_refused_where_a_gradient_would_pass(koila, tmp_path, inputs):
    def work(self, h):
        with torch.no_grad():
            scale = h.exp()
        return h * scale

    module = Model(work)
    path = save(module, inputs, "dynamo", tmp_path)
    with pytest.raises(RefusalError, match=r"no_grad.*torch\.export\.save"):
        koila.run(path, inputs)
    module.first.requires_grad_(False)
    check_step(koila, path, module, inputs, train=["last.*"])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1.5

    @staticmethod
    def backward(context, gradient):
        return -gradient


@pytest.mark.parametrize("way", ["dynamo", "pt2"])
def test_a_custom_backward_is_refused(koila, tmp_path, inputs, way):
    module = Model(lambda _, h: Reverse.apply(h))
    path = save(module, inputs, way, tmp_path)
    with pytest.raises(RefusalError, match=r"torch\.autograd\.Function"):
        koila.run(path, inputs)
    module.first.requires_grad_(False)
    check_step(koila, path, module, inputs, freeze=["first.*"])


def test_a_buffer_is_updated_or_refused(koila, tmp_path, inputs):
    def update_first(self, h):
        self.average.mul_(0.5).add_(h.detach().mean((0, 1)))
        return h - self.average + self.table

    def update_last(self, h):
        centred = h - self.average
        self.average.add_(h.detach().mean((0, 1)))
        return centred

    module = Model(update_first, average=torch.ones(4), table=torch.randn(3, 4))
    step = check_step(koila, save(module, inputs, "dynamo", tmp_path), module, inputs)
    assert "state/average" in step.tensors
    assert len(trained(step)) == 4
    module.work = update_last
    with pytest.raises(RefusalError, match="updates the buffers 'average'"):
        koila.run(save(module, inputs, "dynamo", tmp_path), inputs)


@pytest.mark.parametrize("way", ["onnx", "dynamo"])
def test_the_padding_row_gets_no_gradient(koila, tmp_path, way):
    torch.manual_seed(0)
    module, inputs = Model(), {"x": torch.arange(15).view(5, 3) % 4}
    module.first = nn.Embedding(4, 4, padding_idx=2)
    step = check_step(koila, save(module, inputs, way, tmp_path), module, inputs)
    assert step.tensors["grad/first.weight"].any(1).tolist() == [True, True, False, True]


class LeftPadded(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(4, 12), dropout

    def forward(self, x, mask):
        parts = self.qkv(x).chunk(3, -1)
        boolean = F.scaled_dot_product_attention(*parts, mask, self.dropout)
        additive = F.scaled_dot_product_attention(*parts, mask.float().log())
        return {"loss": (boolean + 2 * additive - x).square().mean()}


def left_padded():
    torch.manual_seed(0)
    real = torch.arange(5) >= torch.arange(4)[:, None] % 3
    return {"x": torch.randn(4, 2, 5, 4), "mask": real[:, None, None].expand(4, 1, 5, 5).tril()}


@pytest.mark.parametrize(("way", "opset"), [("onnx", 17), ("dynamo", 20), ("dynamo", 23)])
def test_a_query_that_sees_no_key_gives_zeros(koila, tmp_path, way, opset):
    inputs, module = left_padded(), LeftPadded()
    check_step(koila, save(module, inputs, way, tmp_path, opset=opset), module, inputs, chunk=3)


def test_attention_keeps_its_dropout(koila, tmp_path):
    inputs = left_padded()
    path = save(LeftPadded(0.5), inputs, "onnx", tmp_path)
    served = koila.run(path, inputs, inference=True).tensors["output/loss"]
    assert abs(koila.run(path, inputs).tensors["loss"] - served) > 1e-3


@pytest.mark.parametrize("producer", ["pytorch", "PaddlePaddle"])
def test_weights_in_constant_nodes_train(koila, tmp_path, inputs, producer):
    module = Model(lambda self, h: self.norm(h), norm=nn.BatchNorm1d(3))
    proto = onnx.load(path := save(module, inputs, "onnx", tmp_path))
    proto.producer_name = producer
    while proto.graph.initializer:
        tensor = proto.graph.initializer.pop()
        proto.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    onnx.save(proto, path)
    assert trained(check_step(koila, path, module, inputs)) == set(dict(module.named_parameters()))


def test_a_mask_is_no_parameter(koila, tmp_path, inputs):
    module = Model(lambda self, h: (h + self.mask).softmax(-1), mask=torch.ones(3, 4).tril().log())
    step = check_step(koila, save(module, inputs, "onnx", tmp_path), module, inputs)
    assert len(trained(step)) == 4


def test_the_range_of_a_size_is_kept(koila, tmp_path, inputs):
    module = Model(lambda _, h: h.sin() if h.shape[0] < 8 else h.cos())
    path = save(module, inputs, "dynamo", tmp_path)
    check_step(koila, path, module, {"x": torch.randn(7, 3, 4)})
    with pytest.raises(RefusalError, match="outside the range"):
        koila.run(path, {"x": torch.randn(8, 3, 4)})


def test_a_backward_slice_is_clamped_as_onnx_says(koila, tmp_path):
    x = torch.arange(10.0).view(2, 5)
    for start, end, step, columns in [
        (3, 0, -1, [3, 2, 1]),
        (9, -9, -2, [4, 2, 0]),
        (-9, -9, -1, [0]),
        (-(2**63), -(2**63), -2, [0]),
    ]:
        text = f"""<ir_version: 8, opset_import: ["": 17]> g (float[n, 5] x) => (float[n, ?] y)
            <int64[1] a = {{{start}}}, int64[1] b = {{{end}}}, int64[1] axis = {{1}},
             int64[1] step = {{{step}}}> {{ y = Slice(x, a, b, axis, step) }}"""
        onnx.save(onnx.parser.parse_model(text), tmp_path / "slice.onnx")
        result = koila.run(tmp_path / "slice.onnx", {"x": x}, inference=True)
        assert result.tensors["output/y"].equal(x[:, columns])
