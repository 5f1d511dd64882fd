"""--precision bf16 and fp16, and the scaling of the loss that float16 needs."""

import itertools

import pytest
import torch
from safetensors.torch import load_file
from test_train import TARGET, TRAIN, X, compile_model, mlp, records, repeatable
from torch import nn


def test_mixed_precision_is_as_close_to_float32_as_autocast(shell):
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(8 * 30, 5))
    x, target = torch.randn(64, 3, 32), torch.randint(5, (64,))
    shell.export(model, x)
    shell.save("in.safetensors", x=x, target=target)
    summary = shell.run(
        "koilac model.onnx --device cpu --loss cross-entropy --precision bf16 --chunk 1"
    )
    assert "--precision bf16 changes the result" in summary
    shell.run("koila run model.plan.json --inputs in.safetensors --out out.safetensors")
    result = load_file(shell / "out.safetensors")

    def gradient(mixed):
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            loss = nn.functional.cross_entropy(model(x), target)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])

    ours = torch.cat([result[f"grad/{name}"].flatten() for name, _ in model.named_parameters()])
    assert ours.dtype == torch.float32
    # It did round, and 64 additions to a bfloat16 accumulator would have lost more.
    theirs = (gradient(True) - gradient(False)).norm()
    assert theirs / 10 < (ours - gradient(False)).norm() < theirs * 1.5


def test_an_outer_product_is_not_rounded(shell):
    class Angles(nn.Module):
        def forward(self, positions):
            return positions @ torch.tensor([[1.0, 0.1, 0.01]])

    x = torch.arange(2000.0).unsqueeze(1)
    shell.export(Angles(), x)
    shell.save("in.safetensors", x=x)
    shell.run("koilac model.onnx --device cpu --inference --precision bf16")
    shell.run("koila run model.plan.json --inputs in.safetensors --out out.safetensors")
    (angles,) = load_file(shell / "out.safetensors").values()
    torch.testing.assert_close(angles, Angles()(x))


class Weighted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.net = mlp(nn.BatchNorm1d(8))
        self.weight = weight

    def forward(self, x):
        return self.net(x).square().mean() * self.weight


def assert_float32s_gradients(shell, module):
    result = load_file(shell / "out")
    ours = torch.cat([result[f"grad/{name}"].flatten() for name, _ in module.named_parameters()])
    theirs = torch.cat([weight.grad.flatten() for weight in module.parameters()])
    assert 1e-6 < (ours - theirs).double().norm() / theirs.double().norm() < 3e-3
    return result


@pytest.mark.parametrize("weight", [1e-14, 1e8])
def test_a_step_finds_a_scale_for_float16_gradients_of_any_size(shell, weight):
    module = compile_model(shell, Weighted(weight), "--precision fp16 --chunk 7")
    shell.run("koila run plan.json --inputs data.safetensors --out out")
    # Tracing has moved the file's running statistics.
    module.net[1].running_mean = load_file(shell / "plan.weights.safetensors")["net.1.running_mean"]
    module(X).backward()
    result = assert_float32s_gradients(shell, module)
    # Tries at other scales have left no trace.
    mean = module.net[1].running_mean
    torch.testing.assert_close(result["state/net.1.running_mean"], mean, atol=1e-4, rtol=0)


def test_tiny_gradients_from_the_caller_do_not_vanish_in_float16(shell):
    module = compile_model(shell, mlp(), "--precision fp16")
    given = torch.randn(50, 3) * 1e-10
    shell.save("in", **{"x": X, "grad/logits": given})
    shell.run("koila run plan.json --inputs in --out out --tf32")
    module(X).backward(given)
    assert_float32s_gradients(shell, module)


@pytest.mark.parametrize("flags", ["--loss mse", "--inference"])
def test_a_value_beyond_float16_is_refused(shell, flags):
    compile_model(shell, nn.Linear(6, 3), f"--precision fp16 {flags}")
    shell.save("in", x=X * 1e6, target=X[:, :3].contiguous())
    shell.refuse("koila run plan.json --inputs in --out out", "not finite", "bf16")


def test_training_in_float16_follows_gradscaler(shell):
    module = compile_model(shell, mlp(), "--loss cross-entropy --precision fp16")
    train = f"{TRAIN} --batch 25 --no-shuffle --lr 0.02 --loss-scale {2**21} --growth-interval 3"
    printed = shell.run(f"{train} --checkpoint whole --log whole.log --epochs 9")
    assert "1 skipped for overflow" in printed

    optimizer = torch.optim.AdamW(module.parameters(), 0.02, weight_decay=0)
    scaler, scales = torch.amp.GradScaler("cpu", 2.0**21, growth_interval=3), []
    steps = records(shell / "whole.log", "step")
    for rows, step in zip(torch.arange(50).split(25) * 9, steps, strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(X[rows]), TARGET[rows])
        scales.append(scaler.get_scale())
        scaler.scale(loss).backward()
        # Autocast rounds other values than Koila does, and so overflows in other steps.
        if step["skipped"]:
            module[0].weight.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()

    assert [step["loss_scale"] for step in steps] == scales
    changes = [after / before for before, after in itertools.pairwise(scales)]
    assert set(changes) == {0.5, 1, 2}
    assert [step["skipped"] for step in steps[:-1]] == [change < 1 for change in changes]
    saved = load_file(shell / "whole")
    for name, weight in module.state_dict().items():
        torch.testing.assert_close(saved[name], weight, rtol=0, atol=3e-3)

    for epochs in (3, 4, 9):
        shell.run(f"{train} --checkpoint parts --log parts.log --epochs {epochs} --resume")
    assert (shell / "parts").read_bytes() == (shell / "whole").read_bytes()
    assert repeatable(shell / "parts.log") == repeatable(shell / "whole.log")


def test_training_stops_when_no_scale_gives_a_finite_gradient(shell):
    class Root(nn.Linear):
        def forward(self, x):
            return super().forward(x).sqrt().mean()

    module = Root(6, 3)
    for weight in module.parameters():
        nn.init.zeros_(weight)
    compile_model(shell, module, "--precision fp16")
    shell.refuse(f"{TRAIN} --checkpoint c --batch 1", "any loss scale")
    shell.refuse("koila run plan.json --inputs data.safetensors --out out", "any loss scale")


def test_an_unknown_precision_is_bad_usage(shell):
    shell.refuse("koilac models/digits.onnx --precision fp8", "file|bf16|fp16", "fp8", status=2)
