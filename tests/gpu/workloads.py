"""The steps that the GPU check measures, with their targets. The weights are random."""

import contextlib
import copy
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

MIB, GIB = 2**20, 2**30


class Target(NamedTuple):
    # Bytes as the driver counts them, so with CUDA's context and code. None is less than any peer.
    limit: int | None
    ratio: float  # of Koila's time to the fastest peer's


class Workload(NamedTuple):
    model: nn.Module  # gives the mean loss of a batch
    batch: tuple[torch.Tensor, ...]
    samples: int  # how many PyTorch takes at a time
    exact: torch.dtype  # in which the right answer is computed
    targets: tuple[Target, ...]
    # Peers beside plain PyTorch: each is a context that gives a tuned copy of the model.
    peers: tuple[tuple[str, Callable], ...] = ()
    streams: bool = False  # Koila's copy of the model stays on the host


class LowRank(nn.Module):
    def __init__(self, frozen, rank=16):
        super().__init__()
        self.frozen = frozen
        self.a = nn.Parameter(frozen.weight.new_empty(frozen.in_features, rank).normal_(std=0.02))
        self.b = nn.Parameter(frozen.weight.new_empty(rank, frozen.out_features).normal_(std=0.02))

    def forward(self, x):
        return self.frozen(x) + x @ self.a @ self.b


class NextToken(nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama = llama.requires_grad_(False)
        for attention in (layer.self_attn for layer in llama.model.layers):
            attention.q_proj, attention.v_proj = map(LowRank, (attention.q_proj, attention.v_proj))

    def forward(self, tokens, real=None, labels=None):
        return self.llama(tokens, real, labels=tokens if labels is None else labels).loss


def llama_with_lora(tiny):
    """In bfloat16, with 1.2B parameters."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layers, words = (64, 1, 512) if tiny else (2048, 16, 128256)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(width // 64, 4),
        num_key_value_heads=max(width // 256, 1),
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return NextToken(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)), words


def llama(tiny):
    """Full sequences, beside PyTorch a sample at a time."""
    model, words = llama_with_lora(tiny)
    tokens = torch.randint(words, (4, 32) if tiny else (8, 2048))
    targets = (Target(8 * MIB if tiny else 6 * GIB, 1.0),)
    return Workload(model, (tokens,), 1, torch.float32, targets)


@contextlib.contextmanager
def with_liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    tuned = copy.deepcopy(model)
    # Liger also replaces some of this module's functions, which Koila's model must get back.
    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=tuned.llama)
        yield tuned


def padded(tiny):
    """A padded batch whose prompts are not scored, beside transformers on the whole batch."""
    model, words = llama_with_lora(tiny)
    lengths = torch.tensor([[32], [24], [16], [8]]) * (1 if tiny else 64)
    position = torch.arange(int(lengths.max()))
    tokens, real = torch.randint(words, (len(lengths), len(position))), position < lengths
    batch = tokens, real.long(), tokens.where(real & (position >= 0.4 * lengths), -100)
    # Liger's kernels need a GPU.
    peers = (("Liger", with_liger),) if not tiny and find_spec("liger_kernel") else ()
    targets = (Target(8 * MIB if tiny else None, 0.7),)
    return Workload(model, batch, len(lengths), torch.float32, targets, peers)


def streamed(tiny):
    """All weights train, and take more than the limit."""
    model, words = llama_with_lora(tiny)
    tokens = torch.randint(words, (4, 32) if tiny else (8, 2048))
    targets = (Target(2 * MIB if tiny else 2 * GIB, 1.3),)
    return Workload(
        model.requires_grad_(), (tokens,), len(tokens), torch.float32, targets, (), True
    )


class Classifier(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.net(images), labels)


def resnet(tiny):
    """A float32 ResNet-50 with BatchNorm, beside PyTorch on the whole batch."""
    from torchvision.models.resnet import Bottleneck, resnet50

    if tiny:
        layers = [nn.Conv2d(3, 16, 3), Bottleneck(16, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        net, count, side, limits = nn.Sequential(*layers), 32, 32, (8 * MIB, 64 * MIB)
    else:
        net, count, side, limits = resnet50(), 128, 224, (3 * GIB, 16 * GIB)
    batch = (torch.randn(count, 3, side, side), torch.randint(16, (count,)))
    targets = (Target(limits[0], 1.5), Target(limits[1], 1.05))
    return Workload(Classifier(net), batch, count, torch.float64, targets)


WORKLOADS = {"llama": llama, "padded": padded, "streamed": streamed, "resnet": resnet}
