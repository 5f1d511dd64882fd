"""Several processes give what one does."""

import json
import socket

import pytest
import torch
from rank_jobs import (
    Classifier,
    Contrastive,
    Normalised,
    Tokens,
    compile_plan,
    export,
    records,
    run,
)
from safetensors.torch import load_file
from torch import nn

RUN = "koila run --inputs data.safetensors --seed 3 --json"
MODELS = {
    "tokens": Tokens,
    "batchnorm": Normalised,
    "contrastive": Contrastive,
    "dropout": lambda: Classifier(nn.Dropout(0.5)),
}


def check_same(actual, wanted, atol=2e-6):
    torch.testing.assert_close(load_file(actual), load_file(wanted), rtol=2e-4, atol=atol)


@pytest.mark.parametrize("name", MODELS)
def test_two_and_three_processes_give_the_result_of_one(shell, name):
    module = MODELS[name]()
    batch = module.batch(7)
    export(shell, module, batch)
    compile_plan(shell, "one.json")
    shell.run(f"{RUN} one.json --out one")
    if name != "dropout":
        module(**batch)[0].backward()
        gradients = {f"grad/{key}": weight.grad for key, weight in module.named_parameters()}
        ours = load_file(shell / "one")
        torch.testing.assert_close({key: ours[key] for key in gradients}, gradients)

    compile_plan(shell, "ranks.json", "--ranks 2 --chunk 3")
    for shares in ["7", "5,2", "1,0,6"]:
        run(shell, f"{RUN} ranks.json --out many --shares {shares}", shares.count(",") + 1)
        check_same(shell / "many", shell / "one")

    for stages in [2, 3]:
        compile_plan(shell, "stages.json", f"--stages {stages} --chunk 2")  # 2, 2, 2 and 1
        report = json.loads(run(shell, f"{RUN} stages.json --out many", stages))
        check_same(shell / "many", shell / "one")
        assert all(rank["chunks"] >= 4 for rank in report["ranks"])


@pytest.mark.parametrize(
    "flags", ["--ranks 2 --spill .", "--ranks 2 --inference", "--stages 2 --inference"]
)
def test_spilling_and_inference_give_the_result_of_one(shell, flags):
    module = Normalised()
    export(shell, module, module.batch(2000))
    compile_plan(shell, "one.json", flags.split(maxsplit=2)[2])
    shell.run(f"{RUN} one.json --out one")
    summary = compile_plan(shell, "many.json", f"{flags} --dim batch=2000", budget="2MiB")
    assert "--spill" not in flags or "spills" in summary
    run(shell, f"{RUN} many.json --out many", 2)
    check_same(shell / "many", shell / "one", atol=2e-5)


@pytest.mark.parametrize(("flags", "shares"), [("--ranks 3", "--shares 2,0,1"), ("--stages 3", "")])
def test_training_follows_one_process(shell, flags, shares):
    """The last batch of an epoch has one sample, and the clipping needs every stage's norm."""
    module = Classifier(nn.LayerNorm(16), nn.Dropout(0.2))
    export(shell, module, module.batch(40))
    compile_plan(shell, "one.json")
    compile_plan(shell, "many.json", flags)
    train = (
        "koila train --data data.safetensors --batch 31 --epochs 3 --hold-out 0.2 "
        "--optimizer sgd --momentum 0.9 --lr 0.1 --clip-norm 0.1"
    )
    shell.run(f"{train} one.json --checkpoint one --log one.log")
    run(shell, f"{train} many.json --checkpoint many --log many.log {shares}", 3)
    check_same(shell / "many", shell / "one")
    unmeasured = {"seconds": 0, "peak_bytes": 0}
    for ours, alone in zip(records(shell / "many.log"), records(shell / "one.log"), strict=True):
        assert ours | unmeasured == pytest.approx(alone | unmeasured, 1e-4)


def test_stages_train_with_adam_in_a_budget_that_one_process_refuses(shell):
    module = Tokens(words=2304, width=256)  # 2.25 MiB of embedding, and as much of blocks
    export(shell, module, module.batch(16))
    shell.refuse(
        "koilac model.onnx --device cpu --optimizer adam --budget 14MiB", "is too little", "Try"
    )
    compile_plan(shell, "plan.json", "--optimizer adam --stages 2", budget="14MiB")
    own = [set(load_file(shell / f"plan{s}.weights.safetensors")) for s in ["", ".stage1"]]
    names = set(module.state_dict())
    assert [own[0] & names, own[1] & names] == [{"embed.weight"}, names - {"embed.weight"}]

    compile_plan(shell, "one.json", budget="64MiB")
    train = "koila train --data data.safetensors --batch 8 --epochs 2"
    run(shell, f"{train} plan.json --checkpoint c --log log", 2)
    shell.run(f"{train} one.json --checkpoint one --log one.log")
    ours, alone = ([line["loss"] for line in records(shell / log)] for log in ["log", "one.log"])
    assert ours == pytest.approx(alone, 1e-3)
    assert ours[-1] < ours[2]  # the two epochs
    assert names <= set(load_file(shell / "c"))


def test_each_rank_has_its_own_budget_and_sends_its_gradients_once(shell):
    module = Tokens(words=2304, width=64)
    export(shell, module, module.batch(64))
    compile_plan(shell, "one.json", budget="64MiB")
    compile_plan(shell, "plan.json", "--ranks 2", budget="64MiB")
    shell.run(f"{RUN} one.json --out one")
    commands = [f"{RUN} plan.json --out many --budget {size}" for size in ["64MiB", "5.5MiB"]]
    large, small = json.loads(run(shell, commands, 2))["ranks"]
    check_same(shell / "many", shell / "one", atol=1e-4)
    assert small["peak_bytes"] <= small["budget_bytes"] == 5.5 * 2**20 < large["peak_bytes"]
    assert small["chunks"] > large["chunks"]
    gradients = sum(weight.nbytes for weight in module.parameters())
    assert gradients < small["sent_bytes"] < gradients + 1024


def test_torchrun_starts_the_ranks_and_they_divide_the_free_memory(shell):
    module = Classifier()
    export(shell, module, module.batch(7))
    compile_plan(shell, "plan.json", "--ranks 2", budget="auto")
    alone = json.loads(shell.run(f"{RUN} plan.json --out one"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    printed = shell.run(
        "env GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 "
        f"--local-addr 127.0.0.1 --master-port {port} --no-python {RUN} plan.json --out many"
    )
    check_same(shell / "many", shell / "one")
    budgets = [rank["budget_bytes"] for rank in json.loads(printed)["ranks"]]
    assert budgets == pytest.approx([alone["budget_bytes"] / 2] * 2, rel=0.4)
