"""Times one step of each workload in Koila and in PyTorch, and prints a table of ratios."""

import argparse
import functools
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from finetuning import JOBS, Job
from meters import MIB, Exported, Figures, best_seconds, count_flops, time_fitted, time_torch
from workloads import ENTRIES, Entry, Product

ALL: dict[str, Entry | Job] = {**ENTRIES, **JOBS}
COLUMNS = {
    "koila": "Koila",
    "by_hand": "PyTorch by hand",
    "compiled": "by hand, with `torch.compile`",
}


@functools.cache
def product_rate() -> float:
    """Flops a second in a large matrix product, by the faster of PyTorch and Koila."""
    size = 2048
    model, batch = Product(), {side: torch.randn(size, size) for side in ("left", "right")}
    with tempfile.TemporaryDirectory() as folder:
        exported = Exported(model, batch, Path(folder))
        exported.compile(1024 * MIB)
        seconds = min(exported.run(5).seconds, best_seconds(model, batch, model.step, 5))
    return 2 * size**3 / seconds


def measure_koila(name: str, options: argparse.Namespace) -> dict[str, Any]:
    budget = ALL[name].budget_mib * MIB
    with tempfile.TemporaryDirectory() as folder:
        exported = None if name in JOBS else Exported(*ALL[name].make(), Path(folder))

        def run(budget: int) -> tuple[Figures, dict[str, Any]]:
            if exported is None:
                return time_fitted(JOBS[name], budget, options.steps)
            exported.compile(budget)
            return exported.run(options.steps + 1), exported.report()

        figures, report = run(budget)
        others = ((report["floor_bytes"] + budget) // 2, 2 * budget) if options.results else ()
        curve = [(budget, figures.seconds), *((other, run(other)[0].seconds) for other in others)]
    return {"koila": figures, "predicted": report["seconds"], "curve": curve}


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    result = {"name": name, **measure_koila(name, options)}
    torch.manual_seed(0)
    model, batch = ALL[name].make()
    result["limit"] = count_flops(model, batch) / product_rate()
    model.prepare()
    result["eager"] = time_torch(model, batch, model.step, options.steps)
    result["by_hand"] = time_torch(model, batch, model.lean_step, options.steps)
    if not options.no_compile:
        model.compile_parts()
        result["compiled"] = time_torch(model, batch, model.lean_step, options.steps)
    return result


def row(result: dict[str, Any]) -> str:
    eager = result["eager"]

    def cell(figures: Figures | None) -> str:
        if figures is None:
            return "not measured"
        return f"{figures.seconds / eager.seconds:.2f} in {figures.peak_bytes // MIB} MiB"

    cells = [f"`{result['name']}`", *(cell(result.get(key)) for key in COLUMNS)]
    cells.append(f"{result['limit'] / eager.seconds:.2f}")
    cells.append(f"{result['predicted'] / eager.seconds:.2f}")
    cells.append(f"{eager.seconds:.1f} s in {eager.peak_bytes // MIB} MiB")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(ALL))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--results", type=Path, help="also try other budgets, and append it all here for plot.py"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(ALL):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    titles = ["Workload", *COLUMNS.values(), "Limit", "Koila, predicted", "PyTorch, whole"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name in options.names or ALL:
        result = measure(name, options)
        print(row(result), flush=True)
        if options.results:
            with options.results.open("a") as file:
                print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
