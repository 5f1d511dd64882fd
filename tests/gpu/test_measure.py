"""A GPU is rarely at hand, so its check's workloads also run here, small and on the CPU."""

import contextlib
import re

import measure
import pytest
import torch
from workloads import Workload


@pytest.fixture(autouse=True)
def _keep_settings():
    precision, threads = torch.get_float32_matmul_precision(), torch.get_num_threads()
    torch.set_num_threads(2)  # scratch grows with the threads, and the budgets are small
    yield
    torch.set_float32_matmul_precision(precision)
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", 1), ("padded", 1), ("streamed", 1), ("resnet", 2)]
)
def test_a_workload_is_judged_and_profiled(name, targets, capsys):
    holds = measure.measure(name, tiny=True)
    report = capsys.readouterr().out
    assert holds, report
    assert report.count("HOLDS") == 2 * targets  # memory, and the gradient
    assert re.search("koila::(masked_matmul|matmul|conv)", report)


def test_the_best_figures_of_all_peers_count(monkeypatch):
    figures = {"PyTorch": (3.0, 10, "its gradient"), "tuned": (2.0, 20, None)}
    monkeypatch.setattr(measure, "timed", lambda label, *_: figures[label])
    peers = (("tuned", contextlib.nullcontext),)
    work = Workload(torch.nn.Linear(1, 1), (), 1, torch.float32, (), peers)
    assert measure.time_peers(measure.Cpu(), work) == (2.0, 10, "its gradient")
