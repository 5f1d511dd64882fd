"""No command spoils a file that it was given, or takes a damaged or foreign one for good."""

import json
import os
import shutil
import time

import onnx
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_train import TARGET, TRAIN, X, compile_model, mlp, records
from torch import nn

RUN = "koila run plan.json --inputs data.safetensors"
KOILAC = "koilac model.onnx --device cpu --budget 8MiB --loss cross-entropy"
WEIGHTS = "plan.weights.safetensors"


def flip_last_bit(path):
    contents = bytearray(path.read_bytes())
    contents[-4] ^= 1
    path.write_bytes(contents)


def test_no_output_overwrites_an_input_or_another_output(shell):
    compile_model(shell, mlp())
    shutil.copy(shell / "data.safetensors", shell / "validation")
    (shell / "soft").symlink_to(WEIGHTS)
    (shell / "dangling").symlink_to("new")
    os.link(shell / "data.safetensors", shell / "hard")
    for command in (
        f"{RUN} --out hard",
        f"{RUN} --out soft",
        f"{RUN} --out new --trace ./plan.json",
        f"{RUN} --out new --trace dangling",
        f"{RUN} --out new --store new",
        f"{TRAIN} --resume --checkpoint soft",
        f"{TRAIN} --resume --checkpoint new --log dangling",
        f"{TRAIN} --resume --checkpoint new --log validation --validation-data validation",
        "koilac inspect plan.json --html soft",
    ):
        shell.refuse(command, "would overwrite")
    shell.run(f"{RUN} --out /dev/null --trace /dev/null")


def test_a_plan_overwrites_no_file_of_its_model(shell):
    compile_model(shell, mlp())
    onnx.save(
        onnx.load(shell / "model.onnx"),
        shell / "model.onnx",
        save_as_external_data=True,
        location="a.stage1.weights.safetensors",
        size_threshold=0,
    )
    for flags in (
        "-o model.onnx",
        "-o data.safetensors --example data.safetensors",
        "-o a.stage1.json",
        "-o a.json --stages 2",
    ):
        shell.refuse(f"{KOILAC} {flags}", "would overwrite")


def test_a_damaged_file_is_refused_by_all_that_read_it(shell):
    compile_model(shell, mlp())
    shell.run(f"{TRAIN} --checkpoint c")
    resume = f"{TRAIN} --checkpoint c --epochs 2 --resume"
    good = (shell / "c").read_bytes()
    flip_last_bit(shell / "c")  # in the optimiser's state
    shell.refuse(resume, "c is damaged")
    shell.refuse("koilac export model.onnx --checkpoint c -o out.onnx", "c is damaged")
    (shell / "c").write_bytes(good.replace(b"adamw", b"adamv"))
    shell.refuse(resume, "c is damaged")

    # Another library lays the file out in its own way, which is no damage.
    (shell / "good").write_bytes(good)
    with safe_open(shell / "good", "pt") as file:
        save_file(load_file(shell / "good"), shell / "c", file.metadata())
    assert "Resuming" in shell.run(resume)

    flip_last_bit(shell / WEIGHTS)
    shell.refuse(f"{RUN} --out out", f"{WEIGHTS} is damaged")


def test_a_plan_refuses_the_weights_of_another_plan(shell):
    compile_model(shell, mlp())
    older = (shell / WEIGHTS).read_bytes()
    compile_model(shell, mlp())
    (shell / WEIGHTS).write_bytes(older)
    shell.refuse(f"{RUN} --out out", "weights of another plan")
    shell.save(WEIGHTS, **{name: w.clone() for name, w in load_file(shell / WEIGHTS).items()})
    shell.run(f"{RUN} --out out")


def test_a_checkpoint_and_a_log_serve_one_run_at_a_time(shell):
    compile_model(shell, mlp())
    (shell / "link").symlink_to("c")
    with shell.start(f"{TRAIN} --checkpoint c --log log --batch 1 --epochs 1000000") as first:
        try:
            while not (shell / "c").exists() and first.poll() is None:
                time.sleep(0.01)
            for flags in ("--checkpoint link", "--checkpoint other --log log"):
                second = shell.call(f"{TRAIN} --batch 1 --resume {flags}")
                assert second.returncode == 1
                assert "in use by another run" in second.stderr
        finally:
            first.kill()
    assert "Resuming" in shell.run(f"{TRAIN} --checkpoint c --log log --batch 1 --resume")
    assert not (shell / ".c.lock").exists()


def test_resuming_drops_only_the_lines_that_it_writes_again(shell):
    compile_model(shell, mlp())
    resume = f"{TRAIN} --log log --resume --checkpoint"

    def steps():
        return [line["step"] for line in records(shell / "log", "step")]

    shell.run(f"{resume} a")
    shutil.copy(shell / "a", shell / "old")
    shell.run(f"{resume} a --epochs 2")
    # As if it had been killed just before it saved the second epoch.
    shutil.copy(shell / "old", shell / "a")
    shell.run(f"{resume} a --epochs 3")
    assert steps() == [1, 2, 3, 4, 5, 6]
    shell.run(f"{resume} old --epochs 2")
    assert steps() == [1, 2, 3, 4, 5, 6, 3, 4]

    history = (shell / "log").read_text()
    shell.run(f"{resume} missing --epochs 2 --seed 1")
    assert (shell / "log").read_text().startswith(history)
    history = (shell / "log").read_text()
    shell.run(f"{TRAIN} --checkpoint b --seed 2")
    shell.run(f"{resume} b --epochs 2 --seed 2")
    assert (shell / "log").read_text().startswith(history)


class Scaled(nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        return x * self.factors


def test_only_the_same_model_is_resumed(shell):
    def model(factor=1.0, activation=nn.Tanh, rate=0.1):
        return mlp(Scaled(torch.tensor([2.0] * 7 + [factor])), activation(), nn.Dropout(rate))

    compile_model(shell, model())
    shell.run(f"{TRAIN} --checkpoint c")
    resume = f"{TRAIN} --checkpoint c --resume --epochs"
    for other in (model(activation=nn.ReLU), model(rate=0.2), model(factor=3.0)):
        compile_model(shell, other)
        shell.refuse(f"{resume} 2", "another run")

    # An export with other first weights, compiled in another way.
    compile_model(shell, model(), "--loss cross-entropy --precision fp16 --dim batch=9")
    assert "after step 2" in shell.run(f"{resume} 2")
    # The same file, which a later Koila imports as another graph.
    plan = json.loads((shell / "plan.json").read_text())
    plan["objective"]["model graph"] = "0"
    (shell / "plan.json").write_text(json.dumps(plan))
    assert "after step 4" in shell.run(f"{resume} 3")


def test_one_changed_element_of_the_data_or_a_frozen_weight_is_noticed(shell):
    model = nn.Sequential(nn.Linear(6, 4000), nn.BatchNorm1d(4000), nn.Linear(4000, 3))
    flags = "--loss cross-entropy --train '2.*' --batchnorm frozen"
    compile_model(shell, model, flags)
    x, target = X.repeat(200, 1), TARGET.repeat(200)
    shell.save("many", x=x, target=target)
    train = "koila train plan.json --data many --checkpoint c --hold-out 0.99 --resume"
    shell.run(train)

    edited = x.clone()
    edited[100, 1] += 1
    shell.save("many", x=edited, target=target)
    shell.refuse(train, "--data")
    shell.save("many", x=x, target=target)
    for name in ("1.running_mean", "0.weight"):
        model.state_dict()[name].view(-1)[1] += 1
        compile_model(shell, model, flags)
        shell.refuse(train, f"frozen weight '{name}'")


def test_no_name_controls_the_terminal(shell):
    mark = "\x1b[31m\x9b\u202e"
    compile_model(shell, mlp())
    text = onnx.load(shell / "model.onnx")
    for node in text.graph.node:
        node.name += mark
        node.input[:] = [name + mark * ("." in name) for name in node.input]
    for weight in text.graph.initializer:
        weight.name += mark
    onnx.save(text, shell / "model.onnx")
    text.graph.node[0].op_type += mark
    onnx.save(text, shell / "unknown.onnx")
    shell.save("odd", **{mark: X})

    for command in (
        f"{KOILAC} -o plan.json --print-after import",
        "koilac unknown.onnx",
        "koilac inspect plan.json --json",
        f"{RUN} --out out --profile --trace /dev/stderr",
        "koila train plan.json --data odd --checkpoint c",
    ):
        done = shell.call(command)
        shown = done.stdout + done.stderr
        assert "[31m" in shown, command
        assert set(shown) & set("\x1b\x9b\u202e") == set(), command
