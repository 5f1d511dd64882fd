"""The benchmark's models: real architectures with seeded weights and data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Batch = dict[str, Tensor]


class Workload(nn.Module):
    """`forward` takes the batch and gives the loss, or a search's result."""

    trains = True

    def step(self, batch: Batch) -> None:
        with torch.set_grad_enabled(self.trains):
            result = self(*batch.values())
        if self.trains:
            result.backward()

    def needed_work(self, batch: Batch) -> None:
        """A step with no product that could be left out, for the physical limit."""
        self.step(batch)

    def held(self) -> list[Tensor]:
        """What lasts from step to step."""
        return list(self.parameters())

    def example(self, batch: Batch) -> Batch:
        """What the exporter traces."""
        return {name: tensor[:2] for name, tensor in batch.items()}

    def free_axes(self, batch: Batch) -> dict[str, dict[int, str]]:
        return {name: {0: "batch"} for name in batch}

    def prepare(self) -> None:
        """What a careful PyTorch user would do first."""

    def compile_parts(self) -> None:
        """Hands what `lean_step` calls to torch.compile."""
        self.compile()

    def lean_step(self, batch: Batch) -> None:
        """The exact way in which a PyTorch user would save memory."""
        raise NotImplementedError

    def checkpointed_step(self, batch: Batch, blocks: Iterable[nn.Module]) -> None:
        for block in blocks:
            if "forward" not in vars(block):
                vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
        self.step(batch)


class Language(Workload):
    def __init__(self) -> None:
        import transformers

        super().__init__()
        plain = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
        self.net = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **plain))

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.net(tokens, attention_mask=torch.ones_like(tokens)).logits
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def needed_work(self, batch: Batch) -> None:
        for tokens, labels in zip(*batch.values(), strict=True):
            scored = int((labels >= 0).sum())  # they come first, and read no later token
            self(tokens[None, :scored], labels[None, :scored]).backward()

    def lean_step(self, batch: Batch) -> None:
        if len(batch["tokens"]) == 1:
            self.checkpointed_step(batch, self.net.transformer.h)
            return
        scored = (batch["labels"] >= 0).sum()
        for tokens, labels in zip(
            *(torch.split(tensor, 4) for tensor in batch.values()), strict=True
        ):
            (self(tokens, labels) * (labels >= 0).sum() / scored).backward()


def language(rows: int, length: int) -> tuple[Workload, Batch]:
    tokens = torch.randint(50257, (rows, length))
    labels = tokens.roll(-1, 1)
    for row in labels[1:]:
        row[int(torch.randint(length // 8, length, ())) :] = -100
    return Language(), {"tokens": tokens, "labels": labels}


class Vision(Workload):
    """Accumulation is wrong under BatchNorm, so such a network names blocks to checkpoint."""

    def __init__(self, net: nn.Module, blocks: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.net, self.blocks = net, list(blocks)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(images), labels)

    def prepare(self) -> None:
        """PyTorch's convolutional networks are fastest with channels-last weights."""
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        for parameter in self.parameters():
            if self.blocks and (layout := layouts.get(parameter.dim())):
                parameter.data = parameter.data.contiguous(memory_format=layout)

    def lean_step(self, batch: Batch) -> None:
        if self.blocks:
            self.checkpointed_step(batch, self.blocks)
            return
        for images, labels in zip(
            *(torch.split(tensor, 8) for tensor in batch.values()), strict=True
        ):
            (self(images, labels) * len(labels) / len(batch["labels"])).backward()


def pictures(count: int) -> Batch:
    return {"images": torch.randn(count, 3, 224, 224), "labels": torch.randint(1000, (count,))}


def vit() -> tuple[Workload, Batch]:
    import timm

    return Vision(timm.create_model("vit_tiny_patch16_224")), pictures(96)


def resnet50() -> tuple[Workload, Batch]:
    import torchvision

    net = torchvision.models.resnet50()
    kind = torchvision.models.resnet.Bottleneck
    return Vision(net, [block for block in net.modules() if isinstance(block, kind)]), pictures(48)


class Segmenter(nn.Module):
    """A 3-D UNet of three levels."""

    def __init__(self) -> None:
        super().__init__()
        channels = [(1, 16), (16, 32), (32, 64), (96, 32), (48, 16)]
        self.stages = nn.ModuleList(self.stage(*pair) for pair in channels)
        self.head = nn.Conv3d(16, 2, 1)

    @staticmethod
    def stage(given: int, made: int) -> nn.Module:
        layers: list[nn.Module] = []
        for before, after in pairwise((given, made, made)):
            layers += [nn.Conv3d(before, after, 3, padding=1), nn.BatchNorm3d(after), nn.GELU()]
        return nn.Sequential(*layers)

    def forward(self, volume: Tensor) -> Tensor:
        fine = self.stages[0](volume)
        middle = self.stages[1](functional.max_pool3d(fine, 2))
        x = self.stages[2](functional.max_pool3d(middle, 2))
        for skip, stage in ((middle, self.stages[3]), (fine, self.stages[4])):
            x = functional.interpolate(x, scale_factor=2, mode="trilinear", align_corners=True)
            x = stage(torch.cat([skip, x], 1))
        logits: Tensor = self.head(x)
        return logits


def volumes(count: int, side: int) -> Batch:
    images = torch.randn(count, 1, side, side, side)
    return {"images": images, "labels": (images[:, 0] > 0).long()}


def unet3d() -> tuple[Workload, Batch]:
    net = Segmenter()
    return Vision(net, net.stages), volumes(2, 96)


class Retrieval(Workload):
    """A MiniLM encoder whose negatives are the other pairs of the batch."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        config = transformers.BertConfig(
            hidden_size=384,
            intermediate_size=1536,
            num_hidden_layers=6,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        )
        self.net = transformers.BertModel(config, add_pooling_layer=False)

    def encode(self, tokens: Tensor) -> Tensor:
        return functional.normalize(self.net(tokens)[0].mean(1))

    @staticmethod
    def match(left: Tensor, right: Tensor) -> Tensor:
        return functional.cross_entropy(left @ right.T * 20, torch.arange(left.shape[0]))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return self.match(self.encode(left), self.encode(right))

    def compile_parts(self) -> None:
        self.net.compile()

    def lean_step(self, batch: Batch) -> None:
        """Gradient caching."""
        pieces = torch.split(torch.cat(list(batch.values())), 16)
        with torch.no_grad():
            codes = torch.cat([self.encode(piece) for piece in pieces])
        (slopes,) = torch.autograd.grad(self.match(*codes.requires_grad_().chunk(2)), codes)
        for piece, slope in zip(pieces, torch.split(slopes, 16), strict=True):
            torch.autograd.backward(self.encode(piece), slope)


def contrastive() -> tuple[Workload, Batch]:
    return Retrieval(), {side: torch.randint(1, 30522, (128, 48)) for side in ("left", "right")}


class Product(Workload):
    trains = False

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def example(self, batch: Batch) -> Batch:
        return batch

    def free_axes(self, batch: Batch) -> dict[str, dict[int, str]]:
        return {}


class Search(Workload):
    trains = False

    def forward(self, queries: Tensor, corpus: Tensor) -> Tensor:
        lengths = queries.square().sum(1, keepdim=True)
        distances = lengths - 2 * queries @ corpus.T + corpus.square().sum(1)
        return distances.topk(8, largest=False).values

    def example(self, batch: Batch) -> Batch:
        return {"queries": batch["queries"][:2], "corpus": batch["corpus"][:16]}

    def free_axes(self, batch: Batch) -> dict[str, dict[int, str]]:
        return {"queries": {0: "batch"}, "corpus": {0: "corpus"}}

    def lean_step(self, batch: Batch) -> None:
        for queries in torch.split(batch["queries"], 256):
            self(queries, batch["corpus"])


def knn() -> tuple[Workload, Batch]:
    return Search(), {"queries": torch.randn(8192, 128), "corpus": torch.randn(50000, 128)}


@dataclass(frozen=True)
class Entry:
    make: Callable[[], tuple[Workload, Batch]]
    budget_mib: int


ENTRIES = {
    "gpt": Entry(lambda: language(16, 128), 896),
    "vit": Entry(vit, 256),
    "contrastive": Entry(contrastive, 320),
    "resnet50": Entry(resnet50, 1280),
    "knn": Entry(knn, 96),
    "long_gpt": Entry(lambda: language(1, 1024), 832),
    "unet3d": Entry(unet3d, 768),
}
