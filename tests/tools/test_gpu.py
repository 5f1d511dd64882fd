"""The programs on a GPU. scripts/cuda-check runs these, and scripts/cuda-compile some."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

pytestmark = pytest.mark.skipif(
    os.environ.get("KOILA_TEST_DEVICE") != "cuda", reason="needs a GPU and the CUDA build"
)

STAND_IN = "KOILA_STAND_IN" in os.environ
DIGITS = "models/digits.onnx --loss cross-entropy --device cuda"
RUN = "koila run plan.json --inputs in.safetensors --out out.safetensors --json"


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    if STAND_IN:
        library = Path(os.environ["KOILA_BIN"], "../lib/libkoila_stand_in.so").resolve(strict=True)
        monkeypatch.setenv("LD_PRELOAD", str(library))
        # The stand-in has no virtual memory.
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:False")


def test_chunks_agree_with_the_whole_batch(shell):
    shell.run(f"koilac verify {DIGITS} --example models/digits.safetensors --budget 128MiB")


class Opaque(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        h = self.layer(x).cumsum(1).sigmoid().lgamma().cummax(0).values
        return torch.linalg.solve(h.T @ h + torch.eye(8), h.T).square().mean()


def test_atens_functions_run_with_no_restart(shell):
    model, x = Opaque().double(), torch.randn(300, 8).double()
    torch.jit.save(torch.jit.trace(model, x), shell / "model.pt")
    shell.save("in.safetensors", x=x)
    flags = "--example in.safetensors --device cuda --budget 256MiB --chunk 64"
    assert "opaque" in shell.run(f"koilac model.pt {flags} -o plan.json")
    assert json.loads(shell.run(RUN))["restarts"] == 0
    model(x).backward()
    actual = load_file(shell / "out.safetensors")["grad/layer.weight"]
    assert (actual - model.layer.weight.grad).norm() < 1e-9 * actual.norm()


def test_the_digits_train_and_resume(shell):
    shell.run(f"koilac {DIGITS} --output logits --dim batch=480 --budget 120MiB -o plan.json")
    train = (
        "koila train plan.json --data models/digits.safetensors --hold-out 0.2 --batch 480 "
        "--epochs 25 --lr 0.01 --weight-decay 0.1 --warmup 5 --schedule cosine "
        "--checkpoint checkpoint --log log"
    )
    shell.run(train)
    accuracy = json.loads((shell / "log").read_text().splitlines()[-1])["validation_accuracy"]
    print("accuracy", accuracy)
    assert accuracy >= 0.97
    assert "Resuming after step 75" in shell.run(f"{train} --resume")


@pytest.mark.skipif(STAND_IN, reason="too much work for a CPU")
@pytest.mark.parametrize("spill", ["host", "."])
def test_weights_inputs_and_outputs_may_each_exceed_the_budget(shell, spill):
    model = nn.Sequential(*[nn.Sequential(nn.Linear(2048, 2048), nn.Tanh()) for _ in range(16)])
    x = torch.randn(32768, 2048)  # 256 MiB each of weights, inputs and outputs
    shell.export(model, x[:2])
    shell.save("in.safetensors", x=x)
    summary = shell.run(
        "koilac model.onnx --inference --device cuda --example in.safetensors --budget 224MiB "
        f"--spill {spill} -o plan.json"
    )
    assert all(kind in summary for kind in ("of frozen weights", "of inputs", "of outputs"))
    report = json.loads(shell.run(f"{RUN} --steps 2"))
    print(report)
    assert report["restarts"] == 0
    with torch.no_grad():
        wanted = model.cuda()(x.cuda()).cpu()
    assert (load_file(shell / "out.safetensors")["output/logits"] - wanted).abs().max() < 1e-5
