"""One rank of test_shards.py, which compares itself with one process on the global batch."""

import contextlib
import copy
import ctypes
import functools
import gc
import re
from pathlib import Path

import koila
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, DEPTH = 301, 384, 12
MIB = 1 << 20


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.scale, self.rare = nn.Parameter(torch.tensor(0.05)), nn.Parameter(torch.ones(1))

    def forward(self, tokens, is_special):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        logits = self.head(x) * self.scale
        return logits * self.rare if is_special else logits


def batch_of(rank):
    """The ranks differ in their samples, lengths and scored tokens, and so in their plans."""
    generator = torch.Generator().manual_seed(rank)
    tokens = torch.randint(WORDS, (3 + rank, 40 + 150 * rank), generator=generator)
    return tokens, tokens.roll(1, 1).masked_fill(tokens < 50 * rank, -100)


def logits_and_labels(model, rank):
    tokens, labels = batch_of(rank)
    return model(tokens, rank == 1).flatten(0, 1), labels.flatten()


def close(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=1e-5)


def trains_as_one_process(rank, ranks):
    torch.manual_seed(0)
    plain = Tagger()
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-3, eps=1e-4) for m in (plain, model)]
    model = koila.fit(model, "6MiB", shard=True)
    for step in range(3):
        parts = zip(*(logits_and_labels(plain, each) for each in range(ranks)), strict=True)
        functional.cross_entropy(*map(torch.cat, parts)).backward()
        loss = functional.cross_entropy(*logits_and_labels(model, rank))
        if step == 1 and rank == 0:  # a run that the other rank has no part in
            assert loss.item() > 0
        loss.backward()
        close(loss.detach(), functional.cross_entropy(*logits_and_labels(plain, rank)).detach())
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (plain, model)]
        close(norms[1].full_tensor(), norms[0])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    close({k: v.full_tensor() for k, v in model.state_dict().items()}, dict(plain.state_dict()))
    with torch.no_grad():
        close(logits_and_labels(model, rank)[0], logits_and_labels(plain, rank)[0])


def anonymous_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def holds_its_share(rank, ranks):
    """64 MiB of weights, which are 256 with their gradients and AdamW's state."""
    before = anonymous_bytes()
    model = koila.fit(
        nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))), "24MiB", shard=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.randn(8 + rank, 1024)).square().mean().backward()
    optimizer.step()
    model.budget.trim()
    grown = (anonymous_bytes() - before) / MIB
    print(f"rank {rank} of {ranks} holds {grown:.0f} MiB")
    assert 256 / ranks - 32 < grown < 256 / ranks + 32


class Checkpointed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: nn.Linear.forward(self, x).tanh(), x, use_reentrant=False)


def no_gradient_is_lost(rank, ranks):
    """The first two backward passes read no weight. In the last two, one rank scores nothing."""
    x = torch.randn(ranks, 6, 8, generator=torch.Generator().manual_seed(0))
    scored = torch.arange(ranks)[:, None, None].expand_as(x).float()
    for kind, loss_of in (
        (nn.Linear, lambda y, _: y.square().mean()),
        (nn.Linear, lambda y, _: torch.fft.rfft(y).abs().mean()),
        (Checkpointed, lambda y, _: y.square().mean()),
        (nn.Linear, lambda y, mask: (y * mask).sum() / mask.sum()),
        (nn.Linear, lambda y, mask: y[mask > 0].mean() if mask.any() else 0 * y.sum()),
    ):
        plain, model = pair(functools.partial(kind, 8, 8))
        loss_of(plain(x), scored).backward()
        loss = loss_of(y := model(x[rank]), scored[rank])
        loss.item()
        loss.backward()
        close(model.weight.grad.full_tensor(), plain.weight.grad)
        del y


def pair(make, budget="8MiB"):
    torch.manual_seed(0)
    plain = make()
    return plain, koila.fit(copy.deepcopy(plain), budget, shard=True)


def any_spelling_of_a_mean_is_global(rank):
    generator = torch.Generator().manual_seed(0)
    x, labels = torch.randn(32, 8, generator=generator), torch.arange(32) % 8
    own = slice(1) if rank == 0 else slice(1, None)
    entropy = functional.cross_entropy
    for loss_of in (
        lambda y, labels: entropy(y, labels).mean(),
        lambda y, labels: entropy(y, labels)[None].sum().nan_to_num(),
        lambda y, labels: torch.stack([entropy(y, labels), y.square().mean()]).sum(),
        lambda y, labels: torch.mul(0.5, entropy(y, labels)),
        lambda y, labels: (y.square() * (y > 0)).sum() / (y > 0).float().sum().clamp(min=1),
        lambda y, labels: entropy(y, labels) + 0 * y.sum(),
        lambda y, labels: (0.5 * y.square().mean(0)).sum(),
        lambda y, labels: y.square().mean(0).mean(),
        lambda y, labels: (y.square() / len(y)).sum(),
        lambda y, labels: (y.square().sum(1) / (labels + 1)).mean(),
    ):
        plain, model = pair(lambda: nn.Linear(8, 8))
        loss_of(plain(x), labels).backward()
        loss_of(model(x[own]), labels[own]).backward()
        close(model.weight.grad.full_tensor(), plain.weight.grad)


def accumulates_in_16_bits(rank, ranks):
    x = torch.randn(ranks, 16, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    plain, model = pair(lambda: nn.Linear(8, 8).bfloat16())
    for each, given in ((plain, x), (model, x[rank])):
        optimizer = torch.optim.SGD(each.parameters(), 0.5)
        for _ in range(2):
            optimizer.zero_grad(set_to_none=False)
            for _ in range(2):
                each(given).float().square().mean().backward()
            optimizer.step()
    assert type(model.weight.grad.to_local()) is torch.Tensor
    torch.testing.assert_close(model.weight.full_tensor(), plain.weight, rtol=0.02, atol=0.004)


class Counting(nn.Linear):
    def forward(self, x):
        while x.abs().max() > 1e-2:
            x = nn.Linear.forward(self, x) / 8
        return x


class Checked(nn.Linear):
    def forward(self, x):
        logits = nn.Linear.forward(self, x)
        assert not logits.isnan().any()
        return logits


def evaluates_unequal_batches(rank):
    """One rank's logits are too large to keep. Then one rank asks more questions than the other."""
    plain, model = pair(lambda: nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 2048)))
    x = torch.randn(4 if rank else 2048, 16)
    with torch.no_grad():
        logits, *_ = [model(x) for _ in range(3)]
        close(logits.square().mean().item(), plain(x).square().mean().item())
        close(logits.amax().item(), plain(x).amax().item())
        dist.barrier()
        logits = pair(lambda: Checked(16, 2048))[1](x)
        with contextlib.nullcontext() if rank else pytest.raises(koila.Error, match="gone on"):
            logits.amax().item()
        dist.barrier()
        plain, model = pair(lambda: Counting(8, 8, bias=False))
        close(model(x[:4, :8] * 1000**rank), plain(x[:4, :8] * 1000**rank))
        dist.barrier()


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(0, 1)
        return nn.Linear.forward(self, x)


class Replaced(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data * 0.9
        return nn.Linear.forward(self, x)


def refuses_what_it_cannot_make_global(rank):
    model = koila.fit(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "4MiB", shard=True)
    with pytest.raises(koila.Error, match="only this rank's samples"):
        model(torch.randn(8, 4)).mean().backward()
    y = model.eval()(torch.randn(8 + rank, 4))
    with pytest.raises(koila.Error, match="each term"):
        (y.mean() + y[:2].square().mean()).backward()
    with pytest.raises(koila.Error, match=r"loss\.backward"):
        torch.autograd.backward(y.mean())
    loss = model(torch.randn(8, 4)).mean()
    if rank == 0:
        loss.detach().numpy()
    with pytest.raises(koila.Error, match="before its memory is used"):
        loss.backward()
    x = torch.randn(8 + rank, 4)
    with pytest.raises(koila.Error, match="sqrt of a rank's whole batch"):
        model(x).square().mean().sqrt().backward()
    with pytest.raises(koila.Error, match="divide a sum by the count"):
        (model(x).square().sum() * (1 / len(x))).backward()
    with pytest.raises(koila.Error, match="scaled by a number"):
        (model(x).square() / (1 + rank)).mean().backward()
    with pytest.raises(koila.Error, match="each term"):
        torch.stack([model(x).square().mean()]).mean().backward()
    assert model[0].weight.grad is None
    first, second = model(x).mean(), model(x).mean()
    first.backward()
    with pytest.raises(koila.Error, match="after each call"):
        second.backward()
    for kind in (Clamped, Replaced):
        with pytest.raises(koila.Error, match="has written weight"):
            koila.fit(kind(4, 4), "4MiB", shard=True)(x)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    trains_as_one_process(dist.get_rank(), dist.get_world_size())
    holds_its_share(dist.get_rank(), dist.get_world_size())
    no_gradient_is_lost(dist.get_rank(), dist.get_world_size())
    any_spelling_of_a_mean_is_global(dist.get_rank())
    accumulates_in_16_bits(dist.get_rank(), dist.get_world_size())
    evaluates_unequal_batches(dist.get_rank())
    refuses_what_it_cannot_make_global(dist.get_rank())
    dist.destroy_process_group()
