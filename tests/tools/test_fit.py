import json

import torch
from torch import nn

DIGITS = "models/digits.onnx --loss cross-entropy"


class Pairs(nn.Module):
    """Takes lengths that are multiples of 8."""

    def forward(self, x):
        return x.reshape(x.shape[0], -1, 8).softmax(-1).sum(1)


def fit(shell, arguments):
    return json.loads(shell.run(f"koilac fit {arguments} --json"))


def test_the_answers_are_the_largest_that_compile(shell):
    options = f"{DIGITS} --device cpu --budget 4MiB"
    answer = fit(shell, f"{options} --maximize batch")
    assert answer["chunked"] > 100 * answer["unchunked"] > 0

    shell.run(f"koilac {options} --dim batch={answer['chunked']} -o plan")
    shell.refuse(f"koilac {options} --dim batch={answer['chunked'] + 1} -o plan", "least")
    for extra in (0, 1):
        shell.run(f"koilac {options} --dim batch={answer['unchunked'] + extra} -o plan")
        peak = json.loads(shell.run("koilac inspect plan --json"))["unchunked_peak_bytes"]
        assert (peak > answer["budget_bytes"]) == bool(extra)


def test_it_needs_neither_the_device_nor_the_memory(shell):
    options = f"{DIGITS} --device cuda --budget 4TiB --maximize batch"
    assert fit(shell, options)["unchunked"] > 10**7
    assert "where the search ends" in shell.run(f"koilac fit {options}")


def test_a_length_respects_what_the_model_takes(shell):
    shell.export(Pairs(), torch.randn(2, 16), dynamic_axes={"x": {0: "batch", 1: "length"}})
    shell.save("example", x=torch.randn(3, 16))
    options = "model.onnx --example example --device cpu --budget 1000001 --maximize length"
    assert fit(shell, f"{options} --inference")["chunked"] == 10**9  # the input streams
    answer = fit(shell, f"{options} --grad-input x")
    assert answer["other_sizes"] == {"batch": 3}
    assert answer["chunked"] % 8 == answer["unchunked"] % 8 == 0
    assert 0 < answer["unchunked"] <= answer["chunked"] < 1000001 / (3 * 4)


def test_bad_requests_are_refused(shell):
    shell.refuse(f"koilac fit {DIGITS} --maximize length", "'length'", "It has: batch")
    shell.refuse(f"koilac fit {DIGITS} --maximize batch --budget 1KiB", "no batch fits", "weights")
    shell.refuse(f"koilac fit {DIGITS} --maximize batch --budget lots", "--budget", status=2)
    shell.refuse(f"koilac fit {DIGITS}", "--maximize", status=2)


def test_a_model_with_no_weights_is_planned_and_never_compiled(shell):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(8)))  # 2 GiB
        sizes = ({0: torch.export.Dim("batch")},)
        program = torch.export.export(model, (torch.zeros(4, 8192),), dynamic_shapes=sizes)
    torch.export.save(program, shell / "model.pt2")
    options = "model.pt2 --loss mse --device cuda --budget 1GiB --spill host"
    (size,) = program.range_constraints  # a .pt2 names a size by its symbol
    answer = fit(shell, f"{options} --maximize {size}")
    assert answer["chunked"] > answer["unchunked"] == 0
    shell.refuse(f"koilac {options} -o plan", "meta device")
