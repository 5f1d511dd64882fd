import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

X = torch.randn(20, 32, generator=torch.Generator().manual_seed(1))
EXPORT = "koilac export model.onnx --checkpoint checkpoint -o"


class Tied(nn.Module):
    """The exporter folds the transpose of `basis` into a weight of its own."""

    def __init__(self):
        super().__init__()
        self.basis = nn.Parameter(torch.randn(32, 12) / 4)

    def forward(self, x):
        return (x @ self.basis).tanh() @ self.basis.t()


def merged():
    """The two norms start out equal, and the exporter keeps one of them."""
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.LayerNorm(32))


def train(shell, flags=""):
    shell.save("data", x=X, target=torch.arange(20))
    shell.run(f"koilac model.onnx --loss cross-entropy --device cpu --budget 8MiB -o plan {flags}")
    shell.run("koila train plan --data data --checkpoint checkpoint --epochs 3 --lr 0.05")


def check_runs_as_trained(shell, module, name):
    before = module.eval()(X)
    weights = {k: v for k, v in load_file(shell / "checkpoint").items() if "optimizer/" not in k}
    assert module.load_state_dict(weights, strict=False).unexpected_keys == []
    onnx.checker.check_model(shell / name)
    [logits] = onnxruntime.InferenceSession(shell / name).run(None, {"x": X.numpy()})
    torch.testing.assert_close(torch.tensor(logits), module(X), rtol=1e-4, atol=1e-5)
    assert not torch.allclose(module(X), before, atol=0.01)


@pytest.mark.parametrize("flags", ["", "--freeze '0.*'", "--freeze '2.*'"])
def test_merged_weights_come_apart(shell, flags):
    module = merged().eval()
    shell.export(module, X)
    assert "Identity" in [node.op_type for node in onnx.load(shell / "model.onnx").graph.node]
    train(shell, flags)
    shell.run(f"{EXPORT} trained.onnx")
    check_runs_as_trained(shell, module, "trained.onnx")


def test_a_tied_transpose_follows_its_weight(shell):
    module = Tied().eval()
    shell.export(module, X, do_constant_folding=True)
    assert len(onnx.load(shell / "model.onnx").graph.initializer) == 2
    train(shell)
    shell.run(f"{EXPORT} trained.onnx")
    check_runs_as_trained(shell, module, "trained.onnx")


def test_what_the_optimiser_took_goes_back_into_the_file(shell):
    rows = [nn.Unflatten(1, (4, 8)), nn.Linear(8, 8), nn.Flatten()]
    module = nn.Sequential(*merged(), *rows).eval()
    nn.init.zeros_(module[1].bias)
    shell.export(module, X, dynamo=True, opset_version=20, verbose=False, training=None)
    stored = {x.name for x in onnx.load(shell / "model.onnx").graph.initializer}
    assert not stored & {"1.bias", "2.weight", "4.weight"}
    train(shell, "--as-exported")
    shell.run(f"{EXPORT} trained.onnx")
    check_runs_as_trained(shell, module, "trained.onnx")


def test_weights_in_constant_nodes_are_written(shell):
    module = nn.Linear(32, 32)
    shell.export(module, X)
    proto = onnx.load(shell / "model.onnx")
    while proto.graph.initializer:
        tensor = proto.graph.initializer.pop()
        node = onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        proto.graph.node.insert(0, node)
    onnx.save(proto, shell / "model.onnx")
    train(shell)
    shell.run(f"{EXPORT} trained.onnx")
    check_runs_as_trained(shell, module, "trained.onnx")


def test_running_statistics_go_into_an_export_for_serving(shell):
    module = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    shell.export(module, X)
    train(shell)
    shell.export(module.eval(), X)
    shell.run(f"{EXPORT} trained.onnx")
    assert "1.running_mean" in load_file(shell / "checkpoint")
    check_runs_as_trained(shell, module, "trained.onnx")


def test_external_weights_move_with_the_copy(shell):
    module, path = merged(), shell / "model.onnx"
    shell.export(module, X)
    onnx.save(
        onnx.load(path), path, save_as_external_data=True, location="a.data", size_threshold=0
    )
    train(shell)
    shell.refuse(f"{EXPORT} a", "would overwrite", "a.data")
    (shell / "out").mkdir()
    shell.run(f"{EXPORT} out/trained.onnx")
    assert (shell / "out/trained.onnx.data").stat().st_size == 32 * 32 * 4
    check_runs_as_trained(shell, module, "out/trained.onnx")


def test_a_checkpoint_that_does_not_fit_is_refused(shell):
    shell.export(nn.Linear(32, 2), X)
    (shell / "old.onnx").write_text("earlier work")
    for tensors, words in [
        ({"other": torch.ones(2)}, ["no weight 'other'"]),
        ({"bias": torch.ones(3)}, ["'bias'", "[2]", "[3]"]),
        ({"bias": torch.ones(2).double()}, ["f32", "f64"]),
        ({}, ["no weights"]),
    ]:
        shell.save("checkpoint", **tensors)
        shell.refuse(f"{EXPORT} old.onnx", *words)
    shell.save("checkpoint", bias=torch.ones(2))
    shell.refuse(f"{EXPORT} model.onnx", "would overwrite")
    shell.refuse(f"{EXPORT} checkpoint", "would overwrite")
    shell.refuse("koilac export old.onnx --checkpoint checkpoint -o new.onnx", "not an ONNX")
    shell.refuse("koilac export model.onnx -o new.onnx", "--checkpoint", status=2)
