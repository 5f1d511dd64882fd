"""One compiled capture, and the runner that borrows the module's tensors for it."""

import html
import json
import re
from dataclasses import dataclass
from typing import Any

import torch

from koila import _core
from koila._archive import shape_guard, write_archive
from koila._budget import Budget
from koila._calls import Call, Model
from koila._errors import BudgetError, CaptureError, Error, warn
from koila._places import place_of_refusal
from koila._results import Results
from koila._trace import FreeAxes, trace


@dataclass(frozen=True)
class Memory:
    """The caller's choices about memory."""

    budget: Budget
    optimizer: str | None


class Plan:
    """How one kind of call runs. `print` gives its summary, and a notebook shows its report."""

    chunks: int
    """The loop iterations that the last forward call took."""

    def __init__(self, model: Model, memory: Memory, call: Call, free: FreeAxes) -> None:
        traced = trace(model, call, free)
        self._name, self._kind, self._shapes = model.name, call.kind, call.shapes
        self._results, self._assumptions = traced.results, traced.assumptions
        self._guard = shape_guard(traced.program)
        self._nodes = len(traced.program.graph.nodes)
        self.chunks = 0
        archive = write_archive(model.name, traced, call)
        self._assumptions.settle()

        options = _options(model, memory, call, traced.results)
        options.device = str(archive.device)
        resident_bytes = sum(tensor.nbytes for tensor in archive.lent.values())
        try:
            lender = memory.budget._lender(archive.device, resident_bytes)
            self._runner = lender.load(archive.capture, options, archive.lent)
        except BudgetError as error:
            raise self._advised(error) from None
        except Error as error:
            place = place_of_refusal(str(error), traced.program.graph_module)
            way_out = f"\n{place}\nSpell that line otherwise, or fit only the submodules around it"
            message = f"cannot compile {model.name}: {error}{way_out if place else ''}"
            raise CaptureError(message) from None
        self._is_random = self._runner.is_random()
        self._device, self._assignments = archive.device, traced.assignments
        if traced.hooked:
            warn(
                f"{model.name}: the forward hooks of {traced.hooked} ran once, on tensors without "
                "data. A plan keeps only what they return"
            )

    def report(self) -> dict[str, Any]:
        """What `koilac inspect --json` gives, for the shapes of the call that made this plan."""
        report: dict[str, Any] = json.loads(self._runner.report())
        return report

    def html(self) -> str:
        """The report as one page, which needs no other file."""
        return self._runner.page()

    def __repr__(self) -> str:
        _, _, lines = self._runner.summary().rstrip().partition("\n")
        return f"{self._name}\n{_in_python_words(lines)}"

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html())}" '
            'style="width: 100%; height: 48em; border: 0"></iframe>'
        )

    def _misfit(self, call: Call) -> str | None:
        """What keeps this plan from serving the call, if anything does."""
        if call.kind != self._kind:
            return "an argument that is not a tensor, or a tensor's type"
        if changed := self._assumptions.broken():
            return changed
        sizes = [size for shape in call.shapes.values() for size in shape]
        if not self._guard(sizes) or not self._runner.accepts(call.shapes):
            return "a size that the model's code depends on"
        return None

    def _run(self, call: Call) -> Any:
        # From the device's generator, so that manual_seed decides dropout as it always has.
        seed = int(torch.randint(2**62, (), device=self._device)) if self._is_random else 0
        try:
            with torch.set_grad_enabled(bool(self._results.differentiable)):
                loss, others, self.chunks = self._runner.forward(call.tensors, seed)
        except BudgetError as error:
            raise self._advised(error) from None
        for state, name, value in self._assignments:
            state[name] = value
        return self._results.rebuild(loss, others)

    def _advised(self, error: BudgetError) -> BudgetError:
        message = _in_python_words(str(error))
        if self._results.differentiable and self._results.loss is None:
            message += " With koila.fit(model, loss=criterion), outputs are never held whole."
        elif self._results.loss is not None and self._results.others:
            message += " With koila.fit(model, outputs=[]), only the loss is returned and held."
        return BudgetError(message, error.required_bytes)


def _options(model: Model, memory: Memory, call: Call, results: Results) -> _core.Options:
    options = _core.Options()
    options.optimizer = memory.optimizer or ""
    options.loss_outputs = [] if results.loss is None else [f"{results.loss}=1"]
    options.outputs = list(results.others)
    options.batch_axes = [
        f"{name}={'none' if axis is None else axis}"
        for name, axis in model.batch_axes.items()
        if name in call.tensors
    ]
    if results.differentiable:
        options.grad_inputs = [name for name, each in call.tensors.items() if each.requires_grad]
    return options


def _in_python_words(text: str) -> str:
    """The compiler's advice names koilac's flags."""
    text = text.replace("--loss or --loss-model", "loss=criterion")
    return re.sub(r"--(budget|optimizer) (\w+)", r'\1="\2"', text)
