"""measure.py WORKLOAD [--tiny]: one of workloads.py through koila.fit, beside PyTorch.

It fails if Koila's gradient is wrong or a target is missed. Memory is what the driver counts, so
nothing else may start or end on a GPU meanwhile. Set PYTORCH_ALLOC_CONF=expandable_segments:True.
With --tiny it runs a small model on the CPU, and judges no time.
"""

import argparse
import copy
import faulthandler
import subprocess
import sys
import tempfile
import time
import traceback

import koila
import torch
from workloads import GIB, MIB, WORKLOADS

STEPS = 4  # the first compiles, and is not the best
LATER_CODE = 128 * MIB  # kernels that the driver has yet to load
BESIDE_BUDGET = 64 * MIB  # the cuBLAS workspace of autograd's thread, and the loss


class Gpu:
    name = "cuda"

    def __init__(self):
        self.others = self.used()  # before this process has a context

    def used(self):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return MIB * sum(map(int, subprocess.check_output(query).split()))

    def context(self):
        """All that this process holds beside PyTorch's allocator. It only ever grows."""
        return self.used() - self.others - torch.cuda.memory_reserved()

    def begin(self, limit=None):
        """Caps PyTorch's allocator as the manual says, and returns the budget that goes with it."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        total = torch.cuda.mem_get_info()[1]
        cap = total if limit is None else min(limit - self.context() - LATER_CODE, total)
        torch.cuda.set_per_process_memory_fraction(cap / total)
        return cap - BESIDE_BUDGET

    def peak(self, _model):
        return self.context() + torch.cuda.max_memory_reserved()

    def wait(self):
        torch.cuda.synchronize()


class Cpu:
    name = "cpu"

    def begin(self, limit=None):
        return limit

    def peak(self, model):
        return model.budget.peak_bytes if hasattr(model, "budget") else 0

    def wait(self):
        pass


def step(model, batch, samples):
    model.zero_grad()
    pieces = list(zip(*(tensor.split(samples) for tensor in batch), strict=True))
    for piece in pieces:
        (model(*piece) / len(pieces)).backward()


def take_gradient(model):
    parts = [p.grad.cpu().double().flatten() for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return torch.cat(parts)


def timed(label, device, model, batch, samples):
    """The best time of a step, the most memory, and the gradient."""
    seconds = []
    for _ in range(STEPS):
        device.wait()
        start = time.perf_counter()
        step(model, batch, samples)
        device.wait()
        seconds.append(time.perf_counter() - start)
    peak = device.peak(model)
    print(f"{label}: {min(seconds):.3f} s (first step {seconds[0]:.1f} s), {peak / GIB:.2f} GiB")
    return min(seconds), peak, take_gradient(model)


def time_peers(device, work):
    """The least time and memory of PyTorch and the tuned peers, and PyTorch's gradient."""
    device.begin()
    runs = [timed("PyTorch", device, work.model, work.batch, work.samples)]
    for label, tuned in work.peers:
        # One copy of the weights is on the device at a time.
        with tuned(work.model.cpu()) as model:
            device.begin()
            runs.append(timed(label, device, model.to(device.name), work.batch, work.samples))
            model.cpu()
        work.model.to(device.name)
    return min(run[0] for run in runs), min(run[1] for run in runs), runs[0][2]


def exact_gradient(work):
    model = copy.deepcopy(work.model).to(work.batch[0].device, work.exact)
    batch = [x.to(work.exact) if x.is_floating_point() else x for x in work.batch]
    torch.set_float32_matmul_precision("highest")
    step(model, batch, work.samples)
    torch.set_float32_matmul_precision("high")
    return take_gradient(model)


def print_profile(label, device, model, batch, samples):
    with torch.profiler.profile() as profile:
        step(model, batch, samples)
        device.wait()
    key = "self_cpu_time_total" if device.name == "cpu" else "self_device_time_total"
    print(f"Profile of {label}")
    print(profile.key_averages().table(sort_by=key, row_limit=25, max_name_column_width=60))


def measure(name, tiny):
    """Prints the figures, and returns whether all that was judged holds."""
    device, verdicts = Cpu() if tiny else Gpu(), []

    def judge(holds, text):
        verdicts.append(holds)
        print(f"{'HOLDS' if holds else 'MISSES'} {name}: {text}")

    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")  # TF32, which cuDNN has by default
    with torch.device(device.name):
        work = WORKLOADS[name](tiny)
    whole = len(work.batch[0])
    baseline, leanest, pytorchs = time_peers(device, work)

    runs = []
    for limit, ratio in work.targets:
        limit = limit or leanest - MIB
        label = f"Koila in {limit // MIB} MiB"
        try:
            spill = tempfile.gettempdir() if tiny else "host"
            more = {"device": device.name, "spill": spill} if work.streams else {}
            model = work.model.cpu() if work.streams else work.model
            fitted = koila.fit(model, budget=device.begin(limit), **more)
            seconds, peak, gradient = timed(label, device, fitted, work.batch, whole)
        except Exception as error:
            traceback.print_exc(file=sys.stdout)
            judge(False, f"{label} raised {type(error).__name__}")
            continue
        print(fitted.plan)
        judge(peak <= limit, f"{label} took {peak // MIB} MiB")
        if not tiny:
            text = f"{label} took {seconds / baseline:.2f} of its peer's time, for at most {ratio}"
            judge(seconds <= ratio * baseline, text)
        runs.append((label, fitted, gradient))

    device.begin()
    exact = exact_gradient(work)
    theirs = float((pytorchs - exact).norm() / exact.norm())
    for label, _, gradient in runs:
        ours = float((gradient - exact).norm() / exact.norm())
        text = f"{label} has a gradient that is off by {ours:.2g}, and PyTorch by {theirs:.2g}"
        judge(ours <= max(2 * theirs, 1e-4), text)

    # Last, since the profiler takes memory and slows each later launch.
    for label, fitted, _ in runs:
        print_profile(label, device, fitted, work.batch, whole)
    print_profile("PyTorch", device, work.model.to(device.name), work.batch, work.samples)
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    faulthandler.enable()
    sys.exit(0 if measure(arguments.workload, arguments.tiny) else 1)
