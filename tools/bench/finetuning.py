"""Fine-tunes a transformers Llama. These workloads go through koila.fit, and update the weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from workloads import Batch, Workload

VOCABULARY = 49152
IGNORED = -100


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base(x) + self.up(self.down(x)) * 0.5
        return y


def adapt(llama: Any, rank: int) -> None:
    for parent in list(llama.requires_grad_(False).model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, rank))


class Finetuning(Workload):
    def __init__(self, width: int, layers: int, rank: int | None) -> None:
        import transformers

        super().__init__()
        sizes: dict[str, Any] = {
            "vocab_size": VOCABULARY,
            "hidden_size": width,
            "intermediate_size": width * 8 // 3,
            "num_hidden_layers": layers,
            "num_attention_heads": width // 64,
            "num_key_value_heads": width // 192,
            "max_position_embeddings": 8192,
        }
        config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes)
        self.net: Any = transformers.LlamaForCausalLM(config)
        if rank:
            adapt(self.net, rank)
        self.trained = [weight for weight in self.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, fused=True)

    def held(self) -> list[Tensor]:
        states = self.optimizer.state.values()
        return super().held() + [tensor for state in states for tensor in state.values()]

    def step(self, batch: Batch) -> None:
        self.net(**batch).loss.backward()
        self.update()

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()

    def prepare(self) -> None:
        """Makes the optimiser's state, so that each way's peak counts it."""
        for weight in self.trained:
            weight.grad = torch.zeros_like(weight)
        self.optimizer.step()

    def compile_parts(self) -> None:
        for layer in self.net.model.layers:
            layer.compile(dynamic=True)

    def lean_step(self, batch: Batch) -> None:
        if not self.net.is_gradient_checkpointing:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})
        self.needed_work(batch)
        self.update()

    def needed_work(self, batch: Batch) -> None:
        """One unpadded sample at a time, and the head on 256 scored rows at a time."""
        scored = (batch["labels"][:, 1:] != IGNORED).sum()
        for tokens, mask, labels in zip(*batch.values(), strict=True):
            length = int(mask.sum())
            keep = labels[1:length] != IGNORED
            hidden = self.net.model(tokens[None, :length]).last_hidden_state[0, :-1][keep]
            cut = hidden.detach().requires_grad_()
            for rows, targets in zip(
                cut.split(256), labels[1:length][keep].split(256), strict=True
            ):
                loss = functional.cross_entropy(self.net.lm_head(rows), targets, reduction="sum")
                torch.autograd.backward(loss / scored)
            hidden.backward(cut.grad)


@dataclass(frozen=True)
class Job:
    width: int
    layers: int
    rank: int | None  # of the adapters; with none, every weight trains, and Koila may spill
    lengths: tuple[int, ...]  # of the samples, which are padded to the longest
    prompt: float  # the share of each sample that is not scored
    budget_mib: int

    def make(self) -> tuple[Finetuning, Batch]:
        lengths, position = torch.tensor(self.lengths)[:, None], torch.arange(max(self.lengths))
        tokens, real = torch.randint(VOCABULARY, (len(lengths), len(position))), position < lengths
        labels = tokens.where(real & (position >= self.prompt * lengths), IGNORED)
        batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}
        return Finetuning(self.width, self.layers, self.rank), batch


JOBS = {
    "sft": Job(576, 30, 16, (512, 380, 260, 130), 0.4, 768),
    "long": Job(576, 4, 16, (8192,), 0.0, 384),
    "full": Job(960, 32, None, (512, 512), 0.0, 512),
}
