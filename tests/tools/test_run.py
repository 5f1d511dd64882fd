"""`koila run`: its report, its refusals, and its memory as the kernel counts it."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

MIB = 1 << 20
RUN_DIGITS = "koila run plan.json --inputs models/digits.safetensors --out out.safetensors"
RUN_WIDE = "koila run plan.json --inputs in.safetensors --out out.safetensors --json"

# A child's peak starts at its parent's size, so a small process stands in between.
PEAK_RSS = """
import os, sys
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def test_report_profile_and_trace(digits):
    done = digits.call(f"{RUN_DIGITS} --steps 2 --json --profile --trace trace.json")
    report = json.loads(done.stdout)
    assert len(report["step_seconds"]) == 2
    assert report["chunks"] > 1
    assert report["restarts"] == 0
    assert report["peak_bytes"] <= report["planned_peak_bytes"] <= 3 * MIB
    assert "koila::conv_weight_grad" in done.stderr
    assert "/conv2/Conv" in done.stderr
    events = json.loads((digits / "trace.json").read_text())["traceEvents"]
    assert max(event["args"].get("bytes", 0) for event in events) == report["peak_bytes"]
    assert load_file(digits / "out.safetensors")["output/logits"].shape == (1797, 10)


def test_rates_predict_and_never_choose(digits):
    def report():
        return json.loads(digits.run("koilac inspect plan.json --json"))

    digits.environment["KOILA_CACHE_DIR"] = str(digits / "cache")
    typical = report()
    assert not typical["rates_measured"]
    predicted = re.compile(r"where ([\d.]+) ms were predicted")
    assert float(predicted.search(digits.run(f"{RUN_DIGITS} --profile"))[1]) > 0
    # A busy machine's rates are used, but not kept.
    assert report()["rates_measured"] == any(digits.folder.glob("cache/rates/*"))
    assert [sweep["chunk"] for sweep in report()["sweeps"]] == [
        sweep["chunk"] for sweep in typical["sweeps"]
    ]
    digits.environment["KOILA_CACHE_DIR"] = str(digits / "plan.json")  # no folder can be made
    assert predicted.search(digits.run(f"{RUN_DIGITS} --profile"))


def test_one_chunk_takes_what_no_chunking_does(shell):
    summary = shell.run(
        "koilac models/digits.onnx --loss cross-entropy --budget 1GiB --device cpu -o plan.json"
    )
    assert "1 chunk of" in summary
    chunked, whole = re.search(r"peak +(.*) with chunking, (.*) without", summary).groups()
    assert chunked == whole


def test_refusals_leave_the_result_alone(digits):
    (digits / "out.safetensors").write_text("earlier work")
    digits.refuse(f"{RUN_DIGITS} --budget 1KiB", "the least that works", "--budget")
    digits.refuse(f"{RUN_DIGITS} --budget 300KiB", "the least that works", "--budget")
    digits.refuse(f"{RUN_DIGITS} --budget lots", "--budget", status=2)
    digits.refuse(f"{RUN_DIGITS} --steps 0", "--steps", status=2)
    digits.refuse(f"{RUN_DIGITS} --trace nowhere/trace.json", "nowhere/trace.json")
    digits.save("plan.weights.safetensors", other=torch.zeros(1))
    digits.refuse(RUN_DIGITS, "plan.weights.safetensors", "conv1")


@pytest.fixture
def wide(shell):
    """Each activation of this batch is 128 MiB, and BatchNorm makes the plan want to keep some."""
    model = nn.Sequential(
        nn.Linear(64, 2048, bias=False), nn.BatchNorm1d(2048), nn.Tanh(), nn.Linear(2048, 4)
    )
    x, target = torch.randn(16384, 64), torch.randint(4, (16384,))
    shell.export(model, x[:2])
    shell.save("in.safetensors", x=x, target=target)
    shell.save("few.safetensors", x=x[:2].clone(), target=target[:2].clone())
    shell.run(
        "koilac model.onnx --device cpu --loss cross-entropy --example in.safetensors -o plan.json"
    )
    nn.functional.cross_entropy(model(x), target).backward()

    def check():
        gradient = load_file(shell / "out.safetensors")["grad/0.weight"]
        assert (gradient - model[0].weight.grad).norm() < 1e-3 * gradient.norm()

    return shell, check


def test_the_process_stays_inside_the_budget(wide):
    shell, check = wide
    (shell / "peak.py").write_text(PEAK_RSS)

    def peak(command):
        return int(shell.run(f"{sys.executable} -S peak.py {command}").split()[-1])

    idle = peak(RUN_WIDE.replace("in.safetensors", "few.safetensors"))
    for budget in (24, 160):
        assert peak(f"{RUN_WIDE} --steps 2 --budget {budget}MiB") - idle < (budget + 32) * MIB
        check()


def test_auto_respects_ulimit(wide):
    shell, check = wide

    def limited(limit, command):
        return f"bash -c 'ulimit -v {limit // 1024} && OMP_NUM_THREADS=2 exec {command}'"

    def run(limit):
        report = json.loads(shell.run(limited(limit, RUN_WIDE)))
        check()
        return report

    # LibTorch's own address space differs between builds, so close in on it from above.
    limit = 6144 * MIB
    for _ in range(8):
        report = run(limit)
        if report["budget_bytes"] < 128 * MIB:
            break
        limit -= report["budget_bytes"] - 100 * MIB
    assert report["peak_bytes"] <= report["budget_bytes"] < 128 * MIB
    assert "ulimit -v" in shell.run(limited(limit, RUN_WIDE.removesuffix(" --json")))
