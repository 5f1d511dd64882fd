"""Ranks that die, stall, stop or disagree."""

import fcntl
import os
import shutil
import signal
import socket

import pytest
import torch
from rank_jobs import Classifier, compile_plan, export, finish, records, refuse, run, start
from safetensors.torch import load_file
from torch import nn

RUN = "koila run --inputs data.safetensors --out out"
TRAIN = (
    "koila train --data data.safetensors --batch 8 --epochs 8 --save-every 3 "
    "--optimizer sgd --momentum 0.5 --lr 0.01"
)
MODES = ["--ranks", "--stages"]


@pytest.fixture
def model(shell):
    module = Classifier(nn.BatchNorm1d(16), nn.Dropout(0.2))
    export(shell, module, module.batch(48))
    return shell


def interrupt(shell, size, victim, how, flags=""):
    """Signals one rank in the middle of training. Rank 0's log is a pipe that holds too little for
    the run to end before that."""
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    command = f"{TRAIN} plan.json --checkpoint c --log /dev/fd/{writer} {flags}"
    processes = start(shell, command, size, pass_fds=[writer])
    os.close(writer)
    try:
        lines = 0
        while lines < 5:
            byte = os.read(reader, 1)
            assert byte, [done.stderr for done in finish(processes)]
            lines += byte == b"\n"
        processes[victim].send_signal(how)
        fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, 65536)
        others = finish(processes[:victim] + processes[victim + 1 :], seconds=60)
        if how == signal.SIGSTOP:
            processes[victim].kill()
        return others, finish([processes[victim]])[0]
    finally:
        os.close(reader)
        for process in processes:
            process.kill()


@pytest.mark.parametrize(("mode", "other"), [MODES, MODES[::-1]])
def test_a_dead_rank_ends_the_others_and_the_checkpoint_resumes_anywhere(model, mode, other):
    compile_plan(model, "one.json")
    compile_plan(model, "plan.json", f"{mode} 3")
    compile_plan(model, "other.json", f"{other} 2")
    model.run(f"{TRAIN} one.json --checkpoint whole")

    survivors, _ = interrupt(model, 3, 1, signal.SIGKILL)
    for done in survivors:
        assert done.returncode == 1
        assert "lost touch with another rank" in done.stderr

    for plan, size in [("other.json", 2), ("one.json", 1)]:
        shutil.copy(model / "c", model / "resumed")
        assert "Resuming" in run(model, f"{TRAIN} {plan} --checkpoint resumed --resume", size)
        torch.testing.assert_close(
            load_file(model / "resumed"), load_file(model / "whole"), rtol=1e-3, atol=1e-5
        )


@pytest.mark.parametrize("mode", MODES)
def test_a_rank_that_stalls_ends_the_others_at_the_timeout(model, mode):
    compile_plan(model, "plan.json", f"{mode} 2")
    (survivor,), _ = interrupt(model, 2, 1, signal.SIGSTOP, "--timeout 4")
    assert survivor.returncode == 1
    assert "did not answer in time" in survivor.stderr


def test_a_signal_to_one_rank_saves_and_stops_all(model):
    compile_plan(model, "plan.json", "--stages 2")
    (leader,), signalled = interrupt(model, 2, 1, signal.SIGTERM)
    assert leader.returncode == signalled.returncode == -signal.SIGTERM
    step = leader.stderr.split("saved after step ")[1].split()[0]
    resumed = run(model, f"{TRAIN} plan.json --checkpoint c --resume", 2)
    assert f"Resuming after step {step} " in resumed


def test_ranks_that_disagree_are_refused(model):
    compile_plan(model, "plan.json", "--ranks 2")
    command = f"{RUN} plan.json"
    refuse(model, [command, f"{command} --seed 1"], 2, "rank 1 has the seed 1")
    refuse(model, [command, f"{command} --shares 1,2"], 2, "rank 1 has --shares [1, 2]")
    refuse(model, [command, f"{command} --budget 3KiB"], 2, "is too little")
    refuse(model, f"{command} --shares 1,2,3", 2, "for each of the 2 ranks")
    train = f"{TRAIN} plan.json --checkpoint c"
    refuse(model, [train, f"{train} --weight-decay 0.5"], 2, "rank 1 has --weight-decay 0.5")
    refuse(model, f"{TRAIN} plan.json --checkpoint nowhere/c", 2, "nowhere/c")
    assert not (model / "out").exists()
    assert not (model / "c").exists()


def test_a_plan_needs_the_processes_that_it_was_made_for(model):
    compile_plan(model, "one.json")
    refuse(model, f"{RUN} one.json", 2, "is for one process", "--ranks")
    compile_plan(model, "plan.json", "--stages 2")
    model.refuse(f"{RUN} plan.json", "need 2 processes, and there is 1")
    refuse(model, f"{RUN} plan.stage1.json", 2, "rank 0 needs its own")
    compile_plan(model, "newer.json", "--stages 2 --chunk 2")
    (model / "newer.stage1.json").replace(model / "plan.stage1.json")
    refuse(model, f"{RUN} plan.json", 2, "rank 1 has the plan")


def test_a_stage_with_other_weights_is_refused(model):
    compile_plan(model, "plan.json", "--stages 2")
    older = {path: path.read_bytes() for path in model.folder.glob("plan.stage1.*")}
    module = Classifier(nn.BatchNorm1d(16), nn.Dropout(0.2))
    export(model, module, module.batch(48))
    compile_plan(model, "plan.json", "--stages 2")
    for path, content in older.items():
        path.write_bytes(content)
    refuse(model, f"{RUN} plan.json", 2, "rank 1 has the plan")


def test_stages_do_not_drop_a_checkpoints_weights(model):
    compile_plan(model, "one.json")
    model.run(f"{TRAIN} one.json --checkpoint c")
    compile_plan(model, "plan.json", "--stages 2 --freeze net.0.weight")
    refuse(model, f"{TRAIN} plan.json --checkpoint c --resume", 2, "'net.0.weight'", "neither")


def test_what_cannot_be_divided_is_refused(shell):
    shell.export(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.zeros(2, 3))
    command = "koilac model.onnx --device cpu"
    for mode in MODES:
        shell.refuse(f"{command} {mode} 2", f"{mode} needs the loss in the plan")
        shell.refuse(f"{command} {mode} 0", "a number from 1", status=2)
    shell.refuse(f"{command} --loss mse --stages 3", "too many", "only 2 layers")
    shell.refuse(f"{command} --loss mse --stages 2 --budget 100", "the least that works")
    shell.refuse(f"{command} --inference --ranks 2 --batch-axis x=none", "no input has a batch")
    shell.refuse(f"{command} --loss mse --ranks 2 --stages 2", "excludes", status=2)
    shell.refuse(f"{command} --loss mse --stages 2 --spill .", "excludes", status=2)


def test_ranks_that_cannot_find_each_other_say_so(model):
    compile_plan(model, "plan.json", "--ranks 2")
    command = f"{RUN} plan.json"
    model.refuse(f"env WORLD_SIZE=2 {command}", "RANK is not")
    model.refuse(f"env WORLD_SIZE=2 RANK=2 {command}", "RANK is '2'", "from 0 to 1")
    (lonely,) = start(model, f"{command} --timeout 1", 2, ranks=[0])
    assert "could not join the others" in finish([lonely])[0].stderr
    assert "Name a new file" in finish([model.start(" ".join(lonely.args))])[0].stderr


def test_rank_0_opens_the_store_where_no_launcher_has(model):
    compile_plan(model, "plan.json", "--ranks 2")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} GLOO_SOCKET_IFNAME=lo"
    done = finish([model.start(f"env {variables} RANK={r} {RUN} plan.json") for r in range(2)])
    assert [one.returncode for one in done] == [0, 0]
    assert "rank 1  peak" in done[0].stdout


def test_ranks_meet_whatever_restarts_their_agents_counted(model):
    """torchrun's store outlives each start. An agent counts only its own workers' failures."""
    compile_plan(model, "plan.json", "--ranks 2")
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def launch(rank, count, timeout=60):
        return model.start(
            f"env WORLD_SIZE=2 RANK={rank} MASTER_ADDR=127.0.0.1 MASTER_PORT={store.port} "
            "GLOO_SOCKET_IFNAME=lo TORCHELASTIC_USE_AGENT_STORE=True "
            f"TORCHELASTIC_RESTART_COUNT={count} {RUN} plan.json --timeout {timeout}"
        )

    assert finish([launch(1, 0, timeout=1)])[0].returncode == 1  # it leaves its keys behind
    for counts in [(0, 0), (0, 0), (0, 1)]:
        done = finish([launch(rank, count) for rank, count in enumerate(counts)])
        assert [one.returncode for one in done] == [0, 0], [one.stderr for one in done]


def test_no_rank_loses_a_file_to_an_output(model):
    compile_plan(model, "plan.json", "--stages 2")
    before = model.files()
    refuse(model, f"{RUN} plan.json --trace plan.stage1.weights.safetensors", 2, "would overwrite")
    model.refuse(f"env WORLD_SIZE=2 RANK=0 {RUN} plan.json --store data.safetensors", "a store")
    assert before.items() <= model.files().items()


def test_ranks_notice_one_changed_element(model):
    compile_plan(model, "plan.json", "--ranks 2")
    x, target = torch.randn(4000, 12), torch.zeros(4000, dtype=torch.int64)
    model.save("a", x=x, target=target)
    x[30, 0] += 1
    model.save("b", x=x, target=target)
    commands = [f"koila run plan.json --out out --inputs {name}" for name in "ab"]
    refuse(model, commands, 2, "rank 1 has --inputs")


@pytest.mark.parametrize("mode", MODES)
def test_ranks_agree_on_the_loss_scale(model, mode):
    compile_plan(model, "one.json", "--precision fp16")
    compile_plan(model, "plan.json", f"--precision fp16 {mode} 2")
    flags = f"--epochs 2 --loss-scale {2**24}"
    train = TRAIN.replace("--epochs 8", flags)
    model.run(f"{train} one.json --checkpoint one --log one.log")
    run(model, f"{train} plan.json --checkpoint two --log two.log", 2)
    one, two = (
        [line.get("skipped") for line in records(model / f"{n}.log")] for n in ("one", "two")
    )
    assert {True, False} <= set(two)
    assert abs(one.count(True) - two.count(True)) <= 1  # a share's sums overflow a little later

    model.run(f"{RUN} one.json")
    alone = {name: tensor.clone() for name, tensor in load_file(model / "out").items()}
    run(model, f"{RUN} plan.json", 2)
    torch.testing.assert_close(load_file(model / "out"), alone, rtol=1e-2, atol=2e-3)


def test_ranks_refuse_a_last_batch_of_one_before_the_epoch(model):
    compile_plan(model, "plan.json", "--ranks 2")
    train = TRAIN.replace("--batch 8", "--batch 47")
    refuse(model, f"{train} plan.json --checkpoint c", 2, "a batch of 1", "--drop-last")
