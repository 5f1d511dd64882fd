"""Ordinary training loops give the same 20 losses with the line as without it."""

import copy

import einops
import koila
import pytest
import torch
import transformers
from einops.layers.torch import Rearrange, Reduce
from fitting import close
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

STEPS = 20
MIB = 2**20


def compare(train, models, budget_bytes, **options):
    """The budget is too small for the step to run whole, and is kept to."""
    plain = copy.deepcopy(models)
    budget = koila.Budget(budget_bytes)
    fitted = [koila.fit(model, budget, **options) for model in models]
    losses = []
    for version in (plain, fitted):
        torch.manual_seed(1)
        losses.append(torch.tensor(train(*version)))
    assert len(losses[0]) == STEPS
    close(losses[1], losses[0], 1e-3)
    assert budget_bytes / 2 < budget.peak_bytes <= budget_bytes
    reports = [plan.report() for model in fitted for plan in model.plans]
    assert max(report["unchunked_peak_bytes"] for report in reports) > budget_bytes
    return plain, fitted


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def test_a_batchnorm_cnn_with_a_short_last_batch():
    def block(given, made):
        return nn.Conv2d(given, made, 3, padding=1, bias=False), nn.BatchNorm2d(made), nn.ReLU(True)

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)
    model = nn.Sequential(*block(3, 16), *block(16, 16), nn.MaxPool2d(2), *block(16, 16), *head)
    labels = torch.randint(4, (215,))
    images = torch.randn(215, 3, 16, 16) + labels.view(-1, 1, 1, 1) / 4
    loader = DataLoader(TensorDataset(images, labels), batch_size=64, shuffle=True)

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        criterion = nn.CrossEntropyLoss()
        return [descend(optimizer, criterion(model(x), y)) for _ in range(5) for x, y in loader]

    (plain,), (fitted,) = compare(train, [model], 3 * MIB)
    assert len(fitted.plans) == 2  # for the first sizes, and then for any
    close(fitted.state_dict(), plain.state_dict(), 1e-2)
    with torch.no_grad():
        close(fitted.eval()(images), fitted.original(images))


def test_a_gan():
    generator = nn.Sequential(
        nn.Linear(8, 16 * 8 * 8),
        nn.Unflatten(1, (16, 8, 8)),
        nn.ConvTranspose2d(16, 16, 4, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 1, 3, padding=1),
        nn.Tanh(),
    )
    critic = nn.Sequential(
        nn.utils.spectral_norm(nn.Conv2d(1, 16, 3, padding=1)),
        nn.LeakyReLU(0.2),
        nn.Conv2d(16, 16, 4, 2, 1, bias=False),
        nn.BatchNorm2d(16),
        nn.LeakyReLU(0.2),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 1),
    )

    def train(generator, critic):
        improve = [torch.optim.SGD(each.parameters(), lr=0.003) for each in (generator, critic)]
        losses = []
        for _ in range(STEPS):
            real, fake = torch.rand(64, 1, 16, 16), generator(torch.randn(64, 8))
            doubt = functional.softplus(-critic(real)) + functional.softplus(critic(fake.detach()))
            first = descend(improve[1], doubt.mean())
            losses.append([first, descend(improve[0], functional.softplus(-critic(fake)).mean())])
        return losses

    compare(train, [generator, critic], 3 * MIB)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_model_on_batches_of_changing_length(family):
    sizes = {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    rest = {"intermediate_size": 64, "num_key_value_heads": 2}
    if family == "gpt2":
        rest = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "max_position_embeddings": 64}
    config = transformers.AutoConfig.for_model(family, **sizes, **rest)

    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        losses = []
        for step in range(STEPS):
            length = 48 - (7 * step) % 37
            tokens = torch.randint(64, (16, length))
            mask = (torch.arange(length) < torch.randint(2, length + 1, (16, 1))).long()
            output = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
            assert output.logits.shape == (16, length, 512)
            output.loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(output.loss.item())
        return losses

    model = transformers.AutoModelForCausalLM.from_config(config)
    _, (fitted,) = compare(train, [model], 3 * MIB, optimizer="adam")
    assert len(fitted.plans) <= 4  # two where the logits fit, and two where they do not


class EinopsTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        patches = Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4)
        self.embed = nn.Sequential(patches, nn.Linear(48, 32))
        self.token = nn.Parameter(torch.randn(32))
        self.mix = nn.Linear(32, 96)
        self.head = nn.Sequential(
            Reduce("b n d -> b d", "mean"), nn.LayerNorm(32), nn.Linear(32, 5)
        )

    def forward(self, images):
        token = einops.repeat(self.token, "d -> b d", b=images.shape[0])
        x, _ = einops.pack([token, self.embed(images)], "b * d")
        q, k, v = einops.rearrange(self.mix(x), "b n (three h d) -> three b h n d", three=3, h=4)
        shares = einops.einsum(q, k, "b h i d, b h j d -> b h i j").softmax(-1)
        return self.head(x + einops.rearrange(shares @ v, "b h n d -> b n (h d)"))


def test_a_model_written_with_einops():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        batches = ((torch.randn(n, 3, 24, 24), torch.randint(5, (n,))) for n in [48, 37] * 10)
        return [descend(optimizer, functional.cross_entropy(model(x), y)) for x, y in batches]

    _, (fitted,) = compare(train, [EinopsTransformer()], 2 * MIB)
    assert len(fitted.plans) == 2  # for the first sizes, and then for any


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv3d(a, b, 3, padding=1, bias=False), nn.BatchNorm3d(b), nn.ReLU())
            for a, b in [(1, 8), (8, 16), (16, 8)]
        )
        self.up = nn.ConvTranspose3d(16, 8, 2, 2)
        self.head = nn.Conv3d(8, 1, 1)

    def forward(self, x):
        near = self.stages[0](x)
        far = self.stages[1](functional.max_pool3d(near, 2))
        return self.head(self.stages[2](torch.cat([near, self.up(far)], 1)))


def test_a_3d_unet():
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for _ in range(STEPS):
            scan = torch.randn(2, 1, 32, 24, 24)
            found, truth = model(scan).sigmoid(), (scan > 0.5).float()
            losses.append(descend(optimizer, 1 - 2 * (found * truth).sum() / (found + truth).sum()))
        return losses

    compare(train, [UNet()], 5 * MIB)


@pytest.mark.parametrize("soft", [False, True])
def test_a_loss_over_rows_and_columns_keeps_no_scores_whole(soft):
    """The scores would take 2,048 * 2,048 * 4 bytes, which is 16 MiB."""
    towers = nn.ModuleList([nn.Linear(12, 8), nn.Linear(6, 8)])
    x, y, groups = torch.randn(2048, 12), torch.randn(2048, 6), torch.randint(99, (2048,))
    results = []
    for each in (copy.deepcopy(towers), koila.fit(towers, "4MiB")):
        scores = each[0](x) @ each[1](y).T
        labels = torch.arange(2048)
        if soft:
            ids = groups + scores.new_zeros((), dtype=torch.long)
            labels = (ids[:, None] == 98 - ids).float()
        loss = functional.cross_entropy(scores, labels) + functional.cross_entropy(scores.T, labels)
        loss.backward()
        results.append([loss.item(), *(weight.grad for weight in each.parameters())])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)

    scores = towers[0](koila.lazy(x, budget="4MiB")) @ towers[1](y).T
    with pytest.raises(koila.Error, match="2048"):
        (
            functional.cross_entropy(scores, groups)
            + functional.cross_entropy(scores.T, groups * 0 + 2048)
        ).item()
