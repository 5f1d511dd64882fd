"""The steps that the GPU check measures, with their targets. The weights are random."""

from typing import NamedTuple

import torch
from torch import nn

MIB, GIB = 2**20, 2**30


class Target(NamedTuple):
    limit: int  # bytes as the driver counts them, so with CUDA's context and code
    ratio: float  # of Koila's time to PyTorch's


class Workload(NamedTuple):
    model: nn.Module  # gives the mean loss of a batch
    batch: tuple[torch.Tensor, ...]
    samples: int  # how many PyTorch takes at a time
    exact: torch.dtype  # in which the right answer is computed
    targets: tuple[Target, ...]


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

    def forward(self, tokens):
        return self.llama(tokens, labels=tokens).loss


def llama(tiny):
    """LoRA on a bfloat16 Llama of 1.2B parameters, beside PyTorch a sample at a time."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layers, words, shape = (64, 1, 512, (4, 32)) if tiny else (2048, 16, 128256, (8, 2048))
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
    model = NextToken(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    targets = (Target(8 * MIB if tiny else 6 * GIB, 1.0),)
    return Workload(model, (torch.randint(words, shape),), 1, torch.float32, targets)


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


WORKLOADS = {"llama": llama, "resnet": resnet}
