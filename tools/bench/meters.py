"""Time, memory and flops of one step, in PyTorch and in Koila."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from finetuning import Job
from safetensors.torch import save_file
from torch.utils import flop_counter
from workloads import Batch, Workload

PROGRAMS = Path(os.environ.get("KOILA_BIN", "build/bin"))
MIB = 1 << 20

Step = Callable[[Batch], None]


class Figures(NamedTuple):
    seconds: float
    peak_bytes: int


def torch_peak(model: Workload, batch: Batch, step: Step) -> int:
    """The most that PyTorch's allocator holds during a step, with weights and inputs."""
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        step(batch)
    events = profile.profiler.kineto_results.events()
    live = peak = sum(tensor.nbytes for tensor in (*model.held(), *batch.values()))
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            live += event.nbytes()
            peak = max(peak, live)
    return peak


def best_seconds(model: Workload, batch: Batch, step: Step, steps: int) -> float:
    seconds = []
    for _ in range(steps):
        model.zero_grad()
        start = time.perf_counter()
        step(batch)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def time_torch(model: Workload, batch: Batch, step: Step, steps: int) -> Figures:
    """The step that is profiled for its peak also warms up."""
    peak = torch_peak(model, batch, step)
    return Figures(best_seconds(model, batch, step, steps), peak)


def count_flops(model: Workload, batch: Batch) -> int:
    """Of the matrix products, convolutions and attention that one step needs."""

    def attention(products: int, causal_at: int) -> Callable[..., int]:
        def count(*shapes: Any, is_causal: bool = False, **_: Any) -> int:
            halved = shapes[causal_at] if len(shapes) > causal_at else is_causal
            return int((1 if halved else 2) * products * shapes[0].numel() * shapes[0][-2])

        return count

    aten = torch.ops.aten
    unlisted = {
        aten._scaled_dot_product_flash_attention_for_cpu: attention(2, causal_at=4),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: attention(4, causal_at=7),
    }
    with flop_counter.FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
        model.needed_work(batch)
    return int(counter.get_total_flops())


def time_fitted(job: Job, budget: int, steps: int) -> tuple[Figures, dict[str, Any]]:
    """Through koila.fit, with its recording. It also gives the plan's report."""
    import koila

    model, batch = job.make()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        more: dict[str, Any] = {"optimizer": "adam"}
        if not job.rank:
            more = {"optimizer": model.optimizer, "spill": folder}
        model.net = koila.fit(model.net, budget, outputs=[], **more)
        seconds = best_seconds(model, batch, model.step, steps + 1)
        return Figures(seconds, model.net.budget.peak_bytes), model.net.plan.report()


class Exported:
    """A workload as an ONNX file in `folder`, with its batch."""

    def __init__(self, model: Workload, batch: Batch, folder: Path) -> None:
        self.folder = folder
        self.flags = ["--device", "cpu", *([] if model.trains else ["--inference"])]
        self.use(batch)
        torch.onnx.export(
            model,
            tuple(model.example(batch).values()),
            folder / "model.onnx",
            dynamo=False,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            input_names=list(batch),
            dynamic_axes=model.free_axes(batch),
        )

    def use(self, batch: Batch) -> None:
        save_file(batch, self.folder / "batch")

    def call(self, program: str, *arguments: str) -> str:
        command = [str((PROGRAMS / program).resolve()), *arguments]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def compile(self, budget: int, *flags: str) -> int:
        """Returns the floor."""
        settings = [*self.flags, *flags, "--budget", str(budget), "--example", "batch"]
        self.call("koilac", "model.onnx", *settings, "-o", "plan.json")
        return int(self.report()["floor_bytes"])

    def report(self) -> dict[str, Any]:
        return dict(json.loads(self.call("koilac", "inspect", "plan.json", "--json")))

    def largest(self, size: str, budget: int) -> int:
        settings = [*self.flags, "--budget", str(budget), "--example", "batch", "--json"]
        answer = self.call("koilac", "fit", "model.onnx", "--maximize", size, *settings)
        return int(json.loads(answer)["chunked"])

    def run(self, steps: int) -> Figures:
        """The best of so many steps."""
        flags = ["--inputs", "batch", "--out", os.devnull, "--steps", str(steps), "--json"]
        report = json.loads(self.call("koila", "run", "plan.json", *flags))
        return Figures(min(report["step_seconds"]), report["peak_bytes"])
