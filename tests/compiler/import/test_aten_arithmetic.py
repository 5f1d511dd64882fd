"""Results that must be PyTorch's to the last bit, which the OpInfo run's margins would not show."""

import pytest
import torch
from aten_calls import Run, record, replay
from opinfo_judge import evaluate
from torch_formats import check_step, save

BF16, F16 = torch.bfloat16, torch.float16


def check_bits(koila, function, *inputs):
    wanted, given = evaluate(function, inputs)
    (got,) = replay(koila, record(function, inputs), [Run(list(inputs), given)])
    for name, value in wanted.items():
        torch.testing.assert_close(got[name], value, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda x: x * 1.0035, BF16),
        (lambda x: x / 1.0035, BF16),
        (lambda x: x * torch.tensor(1.0035), BF16),
        (lambda x: x / torch.tensor(257), BF16),
        (lambda x: x / 1e5, F16),
        (lambda x: x * 1e-8, F16),
        (lambda x: x[:4] + torch.full((4,), 3e4, dtype=F16) / 1e5, F16),
        (lambda x: x * torch.full_like(x, 1.0035), BF16),
        (lambda x: x * (x == 100.1), BF16),
        (lambda x: x * (x == torch.full_like(x, 100.1)), BF16),
    ],
)
def test_numbers_are_rounded_only_where_pytorch_rounds_them(koila, function, dtype):
    check_bits(koila, function, (torch.arange(100.0) * 100).to(dtype).requires_grad_())


def test_a_small_alpha_keeps_a_product_inside_float16(koila):
    x = torch.full((1, 2, 4), 256, dtype=F16)
    check_bits(koila, lambda a: torch.baddbmm(a[..., :2], a, a.mT, beta=0, alpha=1 / 64), x)


def test_a_constant_row_has_no_deviation_though_its_sum_rounds(koila):
    rows = torch.linspace(0.1, 9, 50)[:, None].repeat(1, 7)
    check_bits(koila, lambda x: x.std(1), rows.requires_grad_())


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        steps = torch.arange(8) / 7 + torch.linspace(0, 1, 8) * torch.full((8,), 0.1)
        return {"loss": (x * self.weight * steps).sum(), "steps": steps}


def test_a_file_keeps_the_default_type_that_it_was_exported_with(koila, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        module, inputs = Counts(), {"x": torch.randn(3, 8)}
        step = check_step(koila, save(module, inputs, "pt2", tmp_path), module, inputs)
        assert (step.tensors["output/steps"] - module(**inputs)["steps"]).abs().max() < 1e-15
    finally:
        torch.set_default_dtype(torch.float32)


class Bank(torch.nn.Module):
    """Rows that a mask selects write to a few slots."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4))

    def forward(self, x, slot):
        chosen = x[:, 0] > 0
        bank = torch.ones(3, 4).index_put((slot[chosen],), (x * self.weight)[chosen])
        return {"loss": bank.square().sum(), "bank": bank}


@pytest.mark.parametrize("chunk", [2, 100])
def test_the_last_of_the_selected_rows_wins(koila, tmp_path, chunk):
    torch.manual_seed(0)
    module, inputs = Bank(), {"x": torch.randn(12, 4), "slot": torch.arange(12) % 2}
    check_step(koila, save(module, inputs, "pt2", tmp_path), module, inputs, chunk=chunk)
