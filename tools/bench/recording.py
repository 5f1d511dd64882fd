"""Measures what recording a step and finding its plan cost, beside PyTorch's dispatch of that step.

The model is a 30-layer Llama with LoRA's shape of work, so narrow that its kernels take no time.
"""

import time
from collections.abc import Callable
from typing import Any

import koila
import torch
from finetuning import adapt
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 12


def tiny_llama() -> Any:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=30, use_cache=False, **sizes))
    adapt(model, rank=2)
    return model


def seconds_of(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.thread_time()
    result = work(*arguments)
    return time.thread_time() - start, result


def main() -> None:
    torch.set_num_threads(1)
    model, tokens = tiny_llama(), torch.randint(16, (2, 4))
    fitted, run, running = koila.fit(model, "1GiB"), koila.Plan._run, [0.0]

    def timed_run(*arguments: Any) -> Any:
        running[0], outputs = seconds_of(run, *arguments)
        return outputs

    def step(module: Any) -> None:
        module(input_ids=tokens, labels=tokens).loss.backward()
        model.zero_grad()

    koila.Plan._run = timed_run  # type: ignore[assignment,method-assign]
    first = seconds_of(step, fitted)[0]
    eager, recorded = [], []
    for _ in range(STEPS):
        eager.append(seconds_of(step, model)[0])
        recorded.append(seconds_of(step, fitted)[0] - running[0])
    print(f"eager PyTorch's step: {min(eager) * 1e3:.0f} ms")
    print(f"Koila's, without the plan's run: {min(recorded) / min(eager):.1f} times that")
    print(f"the first step, which compiles: {first:.1f} s")


if __name__ == "__main__":
    main()
