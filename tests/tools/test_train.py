import json
import math
import os
import pty
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

SAMPLES = Path(__file__).with_name("data")
TRAIN = "koila train plan.json --data data.safetensors"
X = torch.randn(50, 6, generator=torch.Generator().manual_seed(1))
TARGET = X[:, :3].argmax(1)


def compile_model(shell, module, flags="--loss cross-entropy --output logits --chunk 5"):
    shell.export(module, X)
    shell.save("data.safetensors", x=X, target=TARGET)
    shell.run(f"koilac model.onnx --device cpu --budget 8MiB -o plan.json {flags}")
    return module


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def records(path, event=None):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [line for line in lines if event in (None, line["event"])]


def repeatable(path):
    """A log without its measurements."""
    return [line | {"seconds": 0, "peak_bytes": 0} for line in records(path)]


@pytest.mark.parametrize(
    ("flags", "make_optimizer", "clip", "rate"),
    [
        ("--optimizer sgd --lr 0.1", lambda p: torch.optim.SGD(p), math.inf, lambda _: 0.1),
        (
            "--optimizer sgd --lr 0.1 --momentum 0.9 --weight-decay 0.01 --clip-norm 0.3",
            lambda p: torch.optim.SGD(p, momentum=0.9, weight_decay=0.01),
            0.3,
            lambda _: 0.1,
        ),
        (
            "--lr 0.05 --weight-decay 0.1 --schedule cosine --warmup 2",
            lambda p: torch.optim.AdamW(p, weight_decay=0.1),
            math.inf,
            lambda i: 0.025 * (i + 1 if i < 2 else 1 + math.cos(math.pi * (i - 2) / 10)),
        ),
    ],
)
def test_training_follows_pytorch(shell, flags, make_optimizer, clip, rate):
    module = compile_model(shell, mlp())
    shell.run(
        f"{TRAIN} --checkpoint c --log log --batch 16 --epochs 3 --no-shuffle {flags} "
        "--validation-data data.safetensors"
    )

    optimizer, losses = make_optimizer(module.parameters()), []
    for step, rows in enumerate(torch.arange(50).split(16) * 3):
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(module(X[rows]), TARGET[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
        losses.append(loss.item())

    assert [line["loss"] for line in records(shell / "log", "step")] == pytest.approx(losses, 1e-4)
    saved = load_file(shell / "c")
    for name, weight in module.state_dict().items():
        torch.testing.assert_close(saved[name], weight, rtol=1e-4, atol=1e-5)
    last = records(shell / "log")[-1]
    assert last["loss"] == pytest.approx(np.average(losses[-4:], weights=[16, 16, 16, 2]), 1e-4)
    assert last["validation_loss"] == pytest.approx(
        nn.functional.cross_entropy(module(X), TARGET).item(), 1e-4
    )
    assert last["validation_accuracy"] == (module(X).argmax(1) == TARGET).sum().item() / 50


def test_each_epoch_has_every_training_sample_once_in_a_new_order(shell):
    """With one sample to a step and no learning, a step's loss tells which sample it had."""
    module = compile_model(shell, mlp())
    shell.run(f"{TRAIN} --checkpoint c --log log --batch 1 --epochs 2 --lr 0 --hold-out 0.2")
    each = nn.functional.cross_entropy(module(X), TARGET, reduction="none")
    rows = [int((each - line["loss"]).abs().argmin()) for line in records(shell / "log", "step")]
    first, second = rows[:40], rows[40:]
    assert first != second
    assert sorted(first) == sorted(second) == sorted(set(first))
    held_out = sorted(set(range(50)) - set(first))
    assert records(shell / "log")[-1]["validation_loss"] == pytest.approx(
        each[held_out].mean().item(), 1e-5
    )


def test_npy_files_of_other_types_give_the_same_run(shell):
    compile_model(shell, mlp())
    np.save(shell / "x.npy", X.double().numpy())
    np.save(shell / "labels.npy", TARGET.to(torch.uint8).numpy())
    shell.run(f"{TRAIN} --checkpoint a --log a.log --batch 7")
    shell.run(
        "koila train --data x.npy --data target=labels.npy plan.json "
        "--checkpoint b --log b.log --batch 7"
    )
    assert repeatable(shell / "a.log") == repeatable(shell / "b.log")


def test_data_may_be_larger_than_the_address_space(shell):
    """Sparse files of 8 GiB under `ulimit -v` of 6 GiB. The first step's label stops the run."""
    shell.export(nn.Linear(8192, 3), torch.zeros(2, 8192))
    shell.run("koilac model.onnx --loss cross-entropy --device cpu --budget 8MiB -o plan.json")
    np.lib.format.open_memmap(shell / "x.npy", "w+", np.float32, (2**18, 8192))
    np.save(shell / "target.npy", np.where(np.arange(2**18) < 64, 0, 99).astype(np.uint8))
    done = shell.call(
        "bash -c 'ulimit -v 6291456; koila train plan.json "
        "--data x.npy --data target.npy --checkpoint c --log log --no-shuffle'"
    )
    assert "99" in done.stderr
    assert [line["step"] for line in records(shell / "log")] == [1, 2]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_resumed_run_equals_one_that_never_stopped(shell, stop):
    compile_model(shell, mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)))
    command = f"{TRAIN} --batch 8 --epochs 100 --hold-out 0.2 --schedule cosine --save-every 3"
    shell.run(f"{command} --checkpoint whole --log whole.log")

    # The log goes through a pipe that fills up, so the run cannot end before the signal comes.
    reader, writer = os.pipe()
    stopped = f"{command} --checkpoint parts --log /dev/fd/{writer}"
    with shell.start(stopped, pass_fds=[writer]) as process, os.fdopen(reader) as pipe:
        os.close(writer)
        lines = [pipe.readline() for _ in range(8)]
        process.send_signal(stop)
        (shell / "parts.log").write_text("".join(lines) + pipe.read() + '{"epoch":2,"ev')
        assert process.wait() == -stop
    assert "Resuming" in shell.run(f"{command} --checkpoint parts --log parts.log --resume")
    assert (shell / "parts").read_bytes() == (shell / "whole").read_bytes()
    assert repeatable(shell / "parts.log") == repeatable(shell / "whole.log")


@pytest.mark.parametrize("sample", ["v1", "v1_frozen", "v2"])
def test_a_stored_checkpoint_still_resumes(shell, sample):
    """Each sample is the first of these two epochs."""
    shell.run(
        "koilac models/digits.onnx --loss cross-entropy --train 'conv1.*' --device cpu -o plan"
    )
    train = "koila train plan --data models/digits.safetensors --batch 900 --epochs 2 --checkpoint"
    shutil.copy(SAMPLES / f"checkpoint_{sample}.safetensors", shell / "resumed")
    data = load_file(shell / "models/digits.safetensors")
    shell.save("other", **data | {"target": data["target"].roll(1)})
    shell.refuse(
        f"{train} resumed --resume".replace("models/digits.safetensors", "other"), "--data"
    )
    assert "after step 2 of 4" in shell.run(f"{train} resumed --resume")
    shell.run(f"{train} whole")
    torch.testing.assert_close(
        load_file(shell / "resumed"), load_file(shell / "whole"), rtol=1e-2, atol=1e-5
    )


def test_a_checkpoint_holds_only_what_trains(shell):
    compile_model(shell, mlp(), "--loss cross-entropy --freeze '0.*'")
    shell.run(f"{TRAIN} --checkpoint c --optimizer sgd")
    assert set(load_file(shell / "c")) == {"2.weight", "2.bias"}


def test_a_terminal_gets_a_progress_bar(shell):
    compile_model(shell, mlp())
    assert shell.call(f"{TRAIN} --checkpoint a").stderr == ""
    screen, terminal = pty.openpty()
    with shell.start(f"{TRAIN} --checkpoint b", stderr=terminal):
        os.close(terminal)
        shown = ""
        with suppress(OSError):  # how a terminal ends
            while part := os.read(screen, 4096):
                shown += part.decode()
    os.close(screen)
    for word in ("[########........]", "loss", "samples/s", "of 8 MiB", "step 1/2"):
        assert word in shown


def test_earlier_work_is_never_overwritten(shell):
    compile_model(shell, mlp())
    shell.run(f"{TRAIN} --checkpoint c --log log")
    shell.refuse(f"{TRAIN} --checkpoint c", "c exists", "--resume")
    shell.refuse(f"{TRAIN} --checkpoint new --log log", "log exists")
    shell.refuse(f"{TRAIN} --checkpoint new --log ./new", "would overwrite")
    shell.refuse(f"{TRAIN} --checkpoint c --resume --log model.onnx", "other than a training log")
    shell.refuse(f"{TRAIN} --checkpoint data.safetensors --resume", "data.safetensors")
    shell.refuse(f"{TRAIN} --checkpoint nowhere/c", "nowhere/c")


def test_only_the_same_run_is_resumed(shell):
    compile_model(shell, mlp())
    shell.run(f"{TRAIN} --checkpoint c")
    resume = f"{TRAIN} --epochs 2 --resume --checkpoint"
    shell.refuse(f"{resume} c --lr 0.5", "--lr", "0.001", "0.5")

    with safe_open(shell / "c", "pt") as file:
        metadata = file.metadata()
    del metadata["koila.checksum"]
    run = json.loads(metadata["koila.training"])
    for change, word in (
        ({"version": 3}, "version 3"),
        ({"loss_scale": 0}, "loss_scale"),
        ({"step": -1}, "step"),
        ({"options": 0}, "damaged"),
    ):
        save_file(
            load_file(shell / "c"),
            shell / "d",
            metadata | {"koila.training": json.dumps(run | change)},
        )
        shell.refuse(f"{resume} d", word)
    (shell / "d").write_bytes((shell / "c").read_bytes()[:-4])
    shell.refuse(f"{resume} d", "cut short")

    shell.save("data.safetensors", x=X + 1, target=TARGET)
    shell.refuse(f"{resume} c", "--data")
    compile_model(shell, nn.Sequential(nn.Linear(6, 3)))
    shell.refuse(f"{resume} c", "other operators")


def test_other_frozen_weights_are_not_resumed(shell):
    flags = "--loss cross-entropy --train '2.*'"
    model = compile_model(shell, mlp(), flags)
    shell.run(f"{TRAIN} --checkpoint c")
    resume = f"{TRAIN} --epochs 2 --resume --checkpoint c"
    compile_model(shell, mlp(), flags)
    shell.refuse(resume, "frozen weight '0.bias'")
    compile_model(shell, model, f"{flags} --chunk 3")
    assert "Resuming" in shell.run(resume)


class Terms(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(nn.BatchNorm1d(8))

    def forward(self, x):
        y = self.layers(x)
        return y, y.square().mean(), y.abs().mean()


class Power(nn.Module):
    def __init__(self, exponent):
        super().__init__()
        self.exponent = exponent

    def forward(self, logits):
        return logits.pow(self.exponent).mean()


@pytest.mark.parametrize(
    ("first", "same", "other", "difference"),
    [
        ("--loss mse", "--loss mse --chunk 3", "--loss l1", "--loss was mse and is now l1"),
        (
            "--loss-output a --loss-output b=0.5",
            "--loss-output b=.50 --loss-output a=1",
            "--loss-output a --loss-output b=0.25",
            "--loss-output was a=1 b=0.5 and is now a=1 b=0.25",
        ),
        (
            "--loss-model square.onnx",
            "--loss-model moved.onnx",
            "--loss-model fourth.onnx",
            "--loss-model was a file",
        ),
        (
            "--loss mse",
            "--loss mse --precision bf16",
            "--loss mse --batchnorm frozen",
            "--batchnorm was not given and is now frozen",
        ),
        (
            "--loss mse --batchnorm ghost",
            "--loss mse --batchnorm ghost --chunk 32",
            "--loss mse --batchnorm ghost --chunk 16",
            "is now ghost with --chunk 16",
        ),
    ],
)
def test_another_objective_is_not_resumed(shell, first, same, other, difference):
    shell.export(Terms(), X, output_names=["logits", "a", "b"])
    shell.export(Power(2), X[:, :3], name="square.onnx")
    shell.export(Power(4), X[:, :3], name="fourth.onnx")
    shutil.copy(shell / "square.onnx", shell / "moved.onnx")
    shell.save("data.safetensors", x=X, target=X[:, :3].contiguous())
    koilac = "koilac model.onnx --device cpu --budget 8MiB -o plan.json"
    resume = f"{TRAIN} --epochs 2 --resume --checkpoint c"
    shell.run(f"{koilac} {first}")
    shell.run(f"{TRAIN} --checkpoint c")

    shell.run(f"{koilac} {other}")
    shell.refuse(resume, difference)
    shell.run(f"{koilac} {same}")
    assert "Resuming" in shell.run(resume)


def test_bad_data_is_refused(shell):
    compile_model(shell, mlp())
    for tensors, words in [
        ({"x": X}, ["'target'", "has: x"]),
        ({"x": X, "target": TARGET[:9]}, ["50", "9"]),
        ({"x": X[:0], "target": TARGET[:0]}, ["0 samples"]),
        ({"x": X.flatten(), "target": TARGET}, ["'x'", "[300]"]),
        ({"x": X[:, :5].contiguous(), "target": TARGET}, ["5", "6"]),
        ({"x": X, "target": TARGET + 0.5}, ["'target'", "whole numbers"]),
        ({"x": X, "target": TARGET * 0 + 77}, ["77"]),
        ({"x": X * math.nan, "target": TARGET}, ["step 1", "not finite"]),
    ]:
        shell.save("data.safetensors", **tensors)
        shell.refuse(f"{TRAIN} --checkpoint c", *words)
    shell.refuse(f"{TRAIN} --checkpoint c --data data.safetensors", "more than once")
    shell.refuse(f"{TRAIN} --checkpoint c --hold-out 0.001", "none for validation")


def test_bad_validation_data_does_not_cost_the_epoch(shell):
    compile_model(shell, mlp())
    shell.save("bad", x=X, target=TARGET * 0 + 77)
    done = shell.call(f"{TRAIN} --checkpoint c --validation-data bad")
    assert done.returncode == 1
    assert "77" in done.stderr
    assert "after step 2" in shell.run(f"{TRAIN} --checkpoint c --resume")


def test_bad_usage_exits_with_2(shell):
    for flags in (
        "--batch 0",
        "--lr nan",
        "--lr -1",
        "--optimizer lion",
        "--momentum 0.9",
        "--seed -1",
        "--hold-out 0.1 --validation-data v",
    ):
        shell.refuse(f"{TRAIN} --checkpoint c {flags}", flags.split()[0], status=2)
    shell.refuse(TRAIN, "--checkpoint", status=2)


def test_a_plan_that_cannot_train_is_refused(shell):
    compile_model(shell, mlp(), "--inference")
    shell.refuse(f"{TRAIN} --checkpoint c", "--inference")
    compile_model(shell, mlp(), "")
    shell.refuse(f"{TRAIN} --checkpoint c", "--loss")
    compile_model(shell, mlp())
    shell.refuse(f"{TRAIN} --checkpoint c --budget 1KiB", "--budget")


def test_a_last_batch_that_cannot_run_is_refused_first_or_dropped(shell):
    compile_model(shell, mlp(nn.BatchNorm1d(8)))
    command = f"{TRAIN} --checkpoint saved --log log --epochs 2"
    shell.refuse(f"{command} --batch 7", "a batch of 1", "--drop-last")
    shell.refuse(f"{command} --batch 51 --drop-last", "leaves nothing")
    shell.run(f"{command} --batch 7 --drop-last")
    steps = records(shell / "log", "step")
    assert [step["samples"] for step in steps] == [7] * 14
    mean = sum(step["loss"] for step in steps[:7]) / 7
    assert records(shell / "log", "epoch")[0]["loss"] == pytest.approx(mean)
