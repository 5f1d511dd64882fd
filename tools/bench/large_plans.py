"""Plans three jobs for Llama-3.1-8B on a GPU, from shapes alone. Nothing runs.

large_plans.py [lora] [full] [qlora] [--layers N]
"""

import argparse
import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import koila
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

GIB = 1 << 30
RANK = 16


class Job(NamedTuple):
    batch: tuple[int, int]
    budget: str
    spill: str | None
    frozen: Callable[[nn.Linear], nn.Module] | None  # with none, all weights train


class Adapted(nn.Module):
    def __init__(self, base: nn.Module, given: int, made: int) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(given, RANK, False), nn.Linear(RANK, made, False)

    def forward(self, x: Tensor) -> Any:
        return self.base(x) + self.up(self.down(x))


def four_bit(layer: nn.Linear) -> nn.Module:
    """As bitsandbytes leaves a layer in NF4, which it cannot do itself without elements."""
    bnb = importlib.import_module("bitsandbytes")
    count = layer.weight.numel()
    state = bnb.functional.QuantState(
        torch.empty(count // 64, dtype=torch.float32),
        layer.weight.shape,
        code=torch.empty(16, dtype=torch.float32),
        blocksize=64,
        quant_type="nf4",
        dtype=torch.bfloat16,
    )
    made: Any = bnb.nn.Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16)
    packed = torch.empty(count // 2, 1, dtype=torch.uint8)
    made.weight = bnb.nn.Params4bit(packed, False, state, quant_type="nf4", bnb_quantized=True)
    return made  # type: ignore[no-any-return]


JOBS = {
    "lora": Job((1, 131072), "7GiB", "host", lambda layer: layer),
    "full": Job((8, 2048), "7GiB", "host", None),
    "qlora": Job((1, 65536), "15GiB", None, four_bit),
}


def llama(job: Job, layers: int) -> nn.Module:
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        use_cache=False,
    )
    with torch.device("meta"):
        model: Any = LlamaForCausalLM(config).requires_grad_(job.frozen is None)
        model.bfloat16()
        for parent in list(model.model.layers.modules()) if job.frozen else ():
            for name, child in list(parent.named_children()):
                if job.frozen and isinstance(child, nn.Linear):
                    sizes = child.in_features, child.out_features
                    adapted = Adapted(nn.Identity(), *sizes).bfloat16()
                    adapted.base = job.frozen(child)
                    setattr(parent, name, adapted)
    return model.train()  # type: ignore[no-any-return]


def plan(model: nn.Module, job: Job) -> koila.Plan:
    tokens = torch.zeros(job.batch, dtype=torch.int64)

    def step(fitted: Any) -> None:
        fitted(tokens, labels=tokens).loss.backward()

    return koila.dry_run(model, step, job.budget, optimizer="adam", spill=job.spill, device="cuda")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--layers", type=int, default=32)
    args = parser.parse_args()
    for name in args.jobs or JOBS:
        job = JOBS[name]
        model, start = llama(job, args.layers), time.perf_counter()
        made = plan(model, job)
        seconds, report = time.perf_counter() - start, made.report()
        least = plan(model, job._replace(budget="100000GiB", spill=None)).report()["flops"]
        weights = sum(each.nbytes for each in model.parameters())
        print(
            f"{name}: planned in {seconds:.0f} s\n{made}\n"
            f"  {report['flops'] / least:.2f} times the flops of a step that recomputes nothing\n"
            f"  moves {report['moved_weight_bytes'] / weights:.2f} times the weights' bytes, and "
            f"{report['moved_other_bytes'] / GIB:.0f} GiB of other values\n"
            f"  {report['spilled_bytes'] / GIB:.0f} GiB on the host\n"
            f"  an estimated {report['seconds']:.1f} s a step",
            flush=True,
        )


if __name__ == "__main__":
    main()
