"""tools/bench/sweep.py, and that its verdicts can be bad ones."""

import json
import subprocess
import sys
from pathlib import Path

import koila
import pytest
import torch
from torch import nn

BENCH = Path(__file__).parents[3] / "tools/bench"


@pytest.fixture
def verdict(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from verdicts import judge

    def verdict(spoil, inputs=8):
        def fit(model, budget, fit=koila.fit):
            spoil(model)
            return fit(model, budget)

        def candidate():
            return nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), (torch.randn(6, inputs),)

        result = {}
        with monkeypatch.context() as patch:
            patch.setattr(koila, "fit", fit)
            judge([candidate], "64MiB", result.update)
        return result["verdict"], result["detail"]

    return verdict


def test_a_result_that_differs_is_wrong(verdict):
    assert verdict(lambda model: None)[0] == "passed"
    scaled = verdict(lambda model: model[0].weight.register_hook(lambda grad: grad * 1.002))
    assert scaled == ("wrong", "grad 0.weight is off by 0.002")
    frozen = verdict(lambda model: model[1].bias.requires_grad_(False))
    assert frozen == ("wrong", "grad 1.bias, missing, is off by inf")
    counted = verdict(lambda model: model[1].num_batches_tracked.add_(1))
    assert counted == ("wrong", "buffer 1.num_batches_tracked is off by 1")


def test_an_error_is_laid_to_the_side_that_raised_it(verdict):
    assert verdict(lambda model: 1 / 0) == ("refused", "ZeroDivisionError: division by zero")
    assert verdict(lambda model: None, inputs=7)[0] == "does not train"


def test_it_runs_the_named_cases_that_its_results_lack(tmp_path):
    pytest.importorskip("transformers")
    results = tmp_path / "results.jsonl"
    results.write_text('{"case": "transformers/gpt2", "verdict": "wrong"}\n')
    names = ["transformers/gpt2", "transformers/llama", "transformers/vit"]
    done = subprocess.run(
        [sys.executable, BENCH / "sweep.py", "--results", results, *names],
        env={"PYTHONPATH": str(Path(koila.__file__).parents[1]), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("2 passed of the 3 that train in PyTorch\n"), done.stderr
    assert done.returncode == 1
    assert sorted(json.loads(line)["case"] for line in results.read_text().splitlines()) == names
