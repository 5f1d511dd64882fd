"""Padded and ignored rows are skipped, and the result is still the whole batch's.

To show that a row is skipped, Koila is given NaN in it, and PyTorch an ordinary number.
"""

import copy
import os
import random

import koila
import pytest
import torch
import torch.nn.functional as F
from fitting import close, same_state
from safetensors.torch import load_file
from torch import nn

DEVICE = os.environ.get("KOILA_TEST_DEVICE", "cpu")
HEADS, WIDTH, LENGTH, CLASSES = 2, 128, 40, 24
RANDOM_WIDTH = 256  # one such layer is worth a mask


def columns(real):
    column = torch.arange(real.shape[-1], device=real.device)
    return column[:, None], column


def causal(q, k, v, real):
    """Nothing hides the padding but its place at the end."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def padded(q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v, real)


def window(q, k, v, real):
    row, column = columns(real)
    return F.scaled_dot_product_attention(q, k, v, real & (column <= row) & (row - column < 5))


def packed(q, k, v, real):
    row, column = columns(real)
    document = real.cumsum(-1) // 9
    return F.scaled_dot_product_attention(q, k, v, (document == document.mT) & (column <= row))


def lowest(real):
    return torch.where(real, 0.0, torch.finfo(torch.float32).min)


def lowest_added(q, k, v, real):
    return (q @ k.transpose(2, 3) / 7 + lowest(real)).softmax(-1) @ v


def unfused(q, k, v, real):
    """As with dropout, something lies between the softmax and the values."""
    return (q @ k.mT / 7 + lowest(real)).softmax(-1).sin() @ v


def masked_twice(q, k, v, real):
    """A query that is padding sees the keys that only one of the masks hides."""
    row, column = columns(real)
    return (q @ k.mT / 7 + lowest(column <= row) + lowest(real)).softmax(-1).sin() @ v


def ignored(head, x, real, labels):
    return F.cross_entropy(head(x).flatten(0, 1), labels.flatten())


def shifted(head, x, real, labels):
    return F.cross_entropy(head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def scattered(head, x, real, labels):
    return ignored(head, x, real, labels.where(labels % 3 == 0, -100))


def multiplied(head, x, real, labels):
    """The zeros of a skipped row have no direction, so this is NaN there."""
    y = head(x)
    each = (y / y.square().sum(-1, keepdim=True).sqrt()).sin().sum(-1)
    return (each * real).sum() / real.sum()


def first_token(head, x, real, labels):
    return head(x[:, 0]).sin().mean()


def last_token(head, x, real, labels):
    return head(x[torch.arange(len(x), device=x.device), real.sum(1) - 1]).sin().mean()


def gathered(head, x, real, labels):
    return head(x.gather(1, (real.sum(1) - 1)[:, None, None].expand(-1, 1, WIDTH))).sin().mean()


def every_token(head, x, real, labels):
    return head(x).sin().mean()


class Transformer(nn.Module):
    def __init__(self, attend, loss):
        super().__init__()
        self.attend, self.loss = attend, loss
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.into = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def hidden(self, x, real):
        x = self.embed(x)
        for into, out in zip(self.into, self.out, strict=True):
            q, k, v = into(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = self.attend(q, k, v, real[:, None, None])
            x = x + F.gelu(out(mixed.transpose(1, 2).flatten(2)))
        return x

    def forward(self, x, real, labels):
        return self.loss(self.head, self.hidden(x, real), real, labels)


def batch_of(lengths, length=LENGTH):
    position, lengths = torch.arange(length), torch.tensor(lengths)[:, None]
    real = position < lengths
    labels = torch.randint(CLASSES, real.shape).where(real & (position > lengths // 3), -100)
    return [each.to(DEVICE) for each in (torch.randn(*real.shape, WIDTH), real, labels)]


def poisoned(x, real, labels):
    return x.masked_fill(~real[..., None], torch.nan), real, labels


def step(model, *batch):
    model.zero_grad()
    loss = model(*batch)
    loss.backward()
    return loss


def agree(fitted, plain, batch, poison=poisoned):
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        wanted = step(plain, *batch)
    close(step(fitted, *poison(*batch)), wanted)
    same_state(fitted, plain)


def models(attend, loss):
    plain = Transformer(attend, loss).to(DEVICE)
    return koila.fit(copy.deepcopy(plain), "1GiB"), plain


@pytest.mark.parametrize(
    ("attend", "loss"),
    [
        (causal, ignored),
        (window, shifted),
        (packed, ignored),
        (padded, scattered),
        (padded, multiplied),
        (lowest_added, first_token),
        (unfused, ignored),
        (causal, last_token),
        (window, gathered),
    ],
)
def test_padding_is_never_read(attend, loss):
    agree(*models(attend, loss), batch_of([LENGTH, 23, 2]))


@pytest.mark.parametrize(("attend", "loss"), [(causal, shifted), (padded, scattered)])
def test_at_the_floor(attend, loss):
    plain, batch = Transformer(attend, loss).to(DEVICE), batch_of([300, 170], 300)
    with pytest.raises(koila.BudgetError) as refusal:
        step(koila.fit(copy.deepcopy(plain), 1), *batch)
    fitted = koila.fit(copy.deepcopy(plain), refusal.value.required_bytes)
    agree(fitted, plain, batch)
    assert max(plan.chunks for plan in fitted.plans) > 2


def test_batches_of_any_shape_and_masks_of_any_kind():
    fitted, plain = models(window, shifted)
    for lengths, length in [([9, 30], 30), ([17, 5, 11], 17), ([21] * 4, 21), ([3, 26], 33)]:
        agree(fitted, plain, batch_of(lengths, length))
    assert len(fitted.plans) < 4


@pytest.mark.parametrize("attend", [lowest_added, masked_twice])
def test_padding_that_is_read_is_right(attend):
    """The padding comes first, and one sample has nothing else."""
    x, real, labels = batch_of([LENGTH, 23, 0])
    agree(*models(attend, every_token), (x, real.flip(1), labels), poison=lambda *batch: batch)


def test_an_output_is_right_where_the_loss_ignores_it():
    (fitted, plain), (x, real, labels) = models(padded, ignored), batch_of([LENGTH, 23])
    outputs = []
    for model in (fitted, plain):
        outputs.append(model.hidden(x, real))
        ignored(model.head, outputs[-1], real, labels).backward()
    close(*outputs)
    same_state(fitted, plain)


def test_a_nan_that_counts_shows():
    (fitted, _), (x, real, labels) = models(causal, ignored), batch_of([LENGTH, 23])
    x[1, 0] = torch.nan  # its own label is ignored, but later tokens attend to it
    assert step(fitted, x, real, labels).isnan()
    assert fitted.head.weight.grad.isnan().any()


@pytest.mark.skipif(DEVICE != "cpu", reason="the programs have GPU tests of their own")
@pytest.mark.parametrize(("attend", "loss"), [(padded, shifted), (lowest_added, multiplied)])
def test_from_onnx(shell, attend, loss):
    onnx = pytest.importorskip("onnx")
    model, batch, names = Transformer(attend, loss), batch_of([30, 12, 5]), ["x", "real", "labels"]
    torch.onnx.export(
        model,
        tuple(batch),
        shell / "model.onnx",
        input_names=names,
        output_names=["loss"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in names},
        dynamo=False,
        do_constant_folding=False,
    )
    used = {each.name for each in onnx.load(shell / "model.onnx").graph.input}
    inputs = zip(names, poisoned(*batch), strict=True)
    shell.save("in.safetensors", **{name: x for name, x in inputs if name in used})
    shell.run("koilac model.onnx --device cpu --example in.safetensors --chunk 2 -o plan.json")
    shell.run("koila run plan.json --inputs in.safetensors --out out.safetensors")
    wanted = {"loss": step(model, *batch)}
    wanted |= {f"grad/{name}": weight.grad for name, weight in model.named_parameters()}
    close(load_file(shell / "out.safetensors"), wanted)


def attended(x, seen, **options):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, seen, scale=0.01, **options)[:, 0]


# Each takes rows and a mask of them. The first few are not finite for a row of zeros.
MOVES = [
    lambda x, m: x / x.square().sum(-1, keepdim=True).sqrt(),
    lambda x, m: x.square().mean(-1, keepdim=True).log() + x,
    lambda x, m: x / x.abs().amax(-1, keepdim=True),
    lambda x, m: x * m[..., None] + 1,
    lambda x, m: torch.where(m[..., None], x, x.cos()),
    lambda x, m: x.masked_fill(m[..., None], 0.5),
    lambda x, m: torch.cat([x[:, 1:], x[:, :1]], 1),
    lambda x, m: F.pad(x[:, :-2], (0, 0, 2, 0), value=1.0),
    lambda x, m: x + x[:, 2:3],
    lambda x, m: x + (x * m[..., None]).sum(1, keepdim=True) / 6,
    lambda x, m: x + x.mean(0),
    lambda x, m: x.cumsum(1) / 3,
    lambda x, m: x.flip(1),
    lambda x, m: x.transpose(0, 1).reshape(x.shape),
    lambda x, m: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
    lambda x, m: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    lambda x, m: F.layer_norm(x, x.shape[-1:]),
    lambda x, m: x + attended(x, m[:, None, None]),
    lambda x, m: x + attended(x, None, is_causal=True),
    lambda x, m: x + (x @ x.mT / 99 + lowest(m[:, None]).to(x.dtype)).softmax(-1).sin() @ x,
]
ENDS = [
    lambda x, m: (x.sin().sum(-1) * m).sum(),
    lambda x, m: x.sin().sum(-1).where(m, 0).sum(),
    lambda x, m: x[:, 1:].sin().sum(-1).masked_fill(m[:, :-1], 0).sum(),
    lambda x, m: x[:, -1].sin().sum(),
    lambda x, m: ((x.argmax(-1) < 9) * m).sum() + (x.sin() * ~m[..., None]).sum(),
]


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        dice = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(RANDOM_WIDTH, RANDOM_WIDTH) for _ in range(5))
        self.moves = [(dice.choice(MOVES), dice.randrange(2)) for _ in range(10)]
        self.end = dice.choice(ENDS)

    def forward(self, x, *masks):
        for i, (move, which) in enumerate(self.moves):
            x = move(x if i % 2 else self.layers[i // 2](x), masks[which])
        return self.end(x, masks[0])


@pytest.mark.parametrize("seed", range(int(os.environ.get("KOILA_GRAPHS", "12"))))
def test_random_models(seed):
    torch.manual_seed(seed)
    plain = Random(seed).to(DEVICE, torch.float64)
    x = torch.randn(4, 6, RANDOM_WIDTH, dtype=torch.float64, device=DEVICE)
    batch = x, *(torch.rand(4, 6, device=DEVICE) < 0.6 for _ in range(2))
    agree(koila.fit(copy.deepcopy(plain), "1GiB"), plain, batch, poison=lambda *batch: batch)


def test_a_softmax_over_nothing_is_still_nan():
    layer, x = nn.Linear(RANDOM_WIDTH, RANDOM_WIDTH), torch.randn(4, LENGTH, RANDOM_WIDTH)
    real = torch.arange(LENGTH) < torch.tensor([[LENGTH], [9], [0], [3]])

    def pooled(x, real):
        h = layer(x)
        weights = h.sum(-1).masked_fill(~real, -torch.inf).softmax(-1)
        return (weights[..., None] * h).sum(1).square().mean()

    (loss := koila.fit(pooled)(x, real)).backward()
    assert pooled(x, real).isnan()
    assert loss.isnan()


def test_zero_over_zero_is_still_nan():
    layer, x = nn.Linear(RANDOM_WIDTH, RANDOM_WIDTH), torch.randn(4, LENGTH, RANDOM_WIDTH)
    real = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [9], [4], [3]])).float()

    def errors(x, real):
        return layer(x).square().mean(-1) * real / real

    with torch.no_grad():
        torch.testing.assert_close(koila.fit(errors)(x, real), errors(x, real), equal_nan=True)


def test_a_sum_over_scattered_rows_is_rounded_once():
    a, b = torch.randn(768, 8192).bfloat16(), torch.randn(8192, 384).bfloat16()
    keep = torch.rand(8192) < 0.7
    with torch.no_grad():
        actual = koila.fit(lambda a, b, keep: (a * keep) @ b)(a, b, keep)
    wanted = (a * keep).float() @ b.float()
    torch.testing.assert_close(actual.float(), wanted, rtol=2**-8, atol=1e-2)
