"""What lies outside the budget: streamed inputs and outputs, and spilled weights and values."""

import json
import re
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_run import MIB, PEAK_RSS
from torch import nn

RUN = "koila run plan.json --inputs in.safetensors --out out.safetensors --json"


def growth(shell, command=RUN):
    """The command's peak resident size, less that of the digits model."""
    (shell / "peak.py").write_text(PEAK_RSS)

    def peak(command):
        return int(shell.run(f"{sys.executable} -S peak.py {command}").split()[-1])

    shell.run("koilac models/digits.onnx --inference --device cpu --budget 2MiB -o idle.json")
    return peak(command) - peak("koila run idle.json --inputs models/digits.safetensors --out idle")


def close(actual, wanted):
    return (actual - wanted).norm() < 1e-4 * wanted.norm()


def test_inputs_and_outputs_stream_from_and_to_their_files(shell):
    model = nn.Sequential(nn.Linear(256, 16), nn.Tanh(), nn.Linear(16, 256))
    x = torch.randn(131072, 256)  # 128 MiB in, and 128 MiB out
    shell.export(model, x[:2])
    shell.save("in.safetensors", x=x)
    options = "model.onnx --inference --device cpu --budget 8MiB -o plan.json"
    assert "128 MiB of outputs" in shell.run(f"koilac {options} --example in.safetensors")
    assert "spills" not in shell.run(f"koilac {options} --dim batch=64")

    assert growth(shell) < (8 + 16) * MIB
    assert close(load_file(shell / "out.safetensors")["output/logits"], model(x))


def test_a_batch_of_koila_train_may_exceed_the_budget(shell):
    model = nn.Linear(1024, 4)
    x, target = torch.randn(32768, 1024), torch.randint(4, (32768,))  # 128 MiB
    shell.export(model, x[:2])
    shell.save("data", x=x, target=target)
    shell.run(
        "koilac model.onnx --device cpu --loss cross-entropy --example data --budget 8MiB "
        "--spill . -o plan.json"
    )
    train = "koila train plan.json --data data --batch 32768 --epochs 1 --checkpoint out --log log"
    assert growth(shell, train) < (8 + 24) * MIB
    loss = json.loads((shell / "log").read_text().splitlines()[0])["loss"]
    assert loss == pytest.approx(nn.functional.cross_entropy(model(x), target).item(), rel=1e-4)


@pytest.fixture
def tall(shell):
    """96 MiB of frozen weights, between two small layers that train."""
    frozen = [layer for _ in range(24) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    model = nn.Sequential(nn.Linear(8, 1024), *frozen, nn.Linear(1024, 4))
    orthogonal = nn.init.orthogonal_(torch.empty(1024, 1024))
    for layer in frozen[::2]:
        layer.weight.data = orthogonal[torch.randperm(1024)]
    x, target = torch.randn(64, 8), torch.randint(4, (64,))
    shell.export(model, x[:2])
    shell.save("in.safetensors", x=x, target=target)
    nn.functional.cross_entropy(model(x), target).backward()
    (shell / "spill").mkdir()
    command = (
        "koilac model.onnx --device cpu --loss cross-entropy --example in.safetensors "
        "--train '0.*' --train '49.*' -o plan.json"
    )
    return shell, command, model[0].weight.grad


def test_a_model_larger_than_the_budget_trains(tall):
    shell, command, wanted = tall
    shell.refuse(f"{command} --budget 24MiB", "the least that works", "--spill DIR it fits")
    refusal = shell.call(f"{command} --budget 1MiB").stderr
    least = re.search(r"With --spill DIR, which is slower, (\S+) is enough", refusal)[1]
    shell.run(f"{command} --budget {least} --spill spill")

    assert "of frozen weights" in shell.run(f"{command} --budget 24MiB --spill spill")
    assert growth(shell) < (24 + 16) * MIB
    assert close(load_file(shell / "out.safetensors")["grad/0.weight"], wanted)

    # Weights are placed again for the budget at load.
    floor = json.loads(shell.run("koilac inspect plan.json --json"))["floor_bytes"]
    assert json.loads(shell.run(f"{RUN} --budget {floor}"))["peak_bytes"] <= floor < 6 * MIB
    assert close(load_file(shell / "out.safetensors")["grad/0.weight"], wanted)
    assert json.loads(shell.run(f"{RUN} --budget 1GiB"))["peak_bytes"] > 96 * MIB


def test_no_file_is_left_after_sigkill_or_a_full_disk(tall):
    shell, command, _ = tall
    shell.run(f"{command} --budget 24MiB --spill spill")
    before = set(shell.folder.rglob("*"))
    with shell.start(f"{RUN} --steps 1000000") as process:
        try:
            deadline = time.monotonic() + 60
            while f"{shell / 'spill'}/" not in Path(f"/proc/{process.pid}/maps").read_text():
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            process.kill()
    assert set(shell.folder.rglob("*")) == before

    shell.refuse(f"bash -c 'ulimit -f 1024 && exec {RUN}'", "cannot spill 4 MiB to", "/spill")
    (shell / "spill").rmdir()
    shell.refuse(RUN, "cannot spill", "No such file")


def test_spilling_is_not_suggested_where_it_does_not_help(shell):
    shell.export(nn.Linear(4, 4), torch.randn(2, 4))
    command = "koilac model.onnx --device cpu --loss mse --dim batch=2"
    refusal = shell.call(f"{command} --budget 1KiB -o plan.json").stderr
    assert "the least that works" in refusal
    assert "--spill" not in refusal
    shell.refuse(f"{command} --spill host -o plan.json", "for a GPU", status=2)


def test_koila_train_updates_weights_that_exceed_the_budget_and_resumes(shell):
    """16 MiB of weights, and 64 with their gradients and AdamW's state."""
    layers = [layer for _ in range(16) for layer in (nn.Linear(512, 512), nn.LayerNorm(512))]
    model, x = nn.Sequential(*layers), torch.randn(96, 512)
    shell.export(model, x[:2])
    shell.save("data.safetensors", x=x, target=-x)
    (shell / "spill").mkdir()
    summary = shell.run(
        "koilac model.onnx --device cpu --loss mse --budget 8MiB --spill spill -o plan.json"
    )
    assert "of gradients" in summary
    weights = (shell / "plan.weights.safetensors").read_bytes()

    train = "koila train plan.json --data data.safetensors --batch 48 --clip-norm 0.1 --checkpoint"
    shell.run(f"{train} roomy.safetensors --budget 1GiB")
    assert growth(shell, f"{train} tight.safetensors") < (8 + 24) * MIB
    shell.run(f"{train} tight.safetensors --resume")
    tight, roomy = (load_file(shell / f"{name}.safetensors") for name in ("tight", "roomy"))
    torch.testing.assert_close(tight, roomy, rtol=1e-3, atol=1e-4)
    assert not torch.equal(tight["0.weight"], model[0].weight)
    assert (shell / "plan.weights.safetensors").read_bytes() == weights
