"""A compiled recording, and which other recordings of its structure it serves."""

import contextlib
import html
import json
import operator
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from koila import _core
from koila._errors import BudgetError
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf
from koila._graph.recording import Recording, is_weight
from koila._plans import disk
from koila._plans.budget import LEAST_SPILLED_BYTES, Scope, Spilling
from koila._plans.exchange import Pages, Visit, exchange
from koila._plans.lowering import Lowering, Sample
from koila._plans.packed import tensors_inside
from koila._plans.program import TYPE_CODES

SECONDS_WORTH_SAVING = 2.0
SECONDS_BEFORE_PROGRESS = 2.0

Numbers = Sequence[Any]


class Plan:
    """How one kind of step runs. `print` gives its summary, and a notebook shows its report."""

    chunks: int
    """The loop iterations that its last run took."""

    def __init__(
        self,
        recording: Recording,
        samples: Sequence[Sample],
        scopes: Sequence[Scope],
        held_bytes: int,
        prepaid_bytes: int,
        spilling: Spilling,
    ) -> None:
        names = {id(w): name for each in scopes for name, w in each.module.named_parameters()}
        for name, weight in (pair for each in scopes for pair in each.module.named_parameters()):
            for index, inner in enumerate(tensors_inside(weight)):
                names.setdefault(id(inner), f"{name}.{index}")
        self._spilling = spilling
        self._exchanged = gradients = exchange.takes(recording)
        if spilling.gradients and not exchange.joins(recording):
            sizes = [root.type.nbytes for root in recording.roots[: recording.gradients]]
            gradients = [i for i, size in enumerate(sizes) if size >= LEAST_SPILLED_BYTES]
        self._gradients = {i: recording.roots[i].type for i in gradients}
        names |= {id(s.origin): s.name for each in scopes for s in each.shares.values()}
        lowering = Lowering(recording, samples, names)
        self.chunks = 0
        self._name = " and ".join(dict.fromkeys(scope.name for scope in scopes))
        self._numbers, self._held_bytes = recording.numbers, held_bytes
        self._input_bytes = recording.input_bytes
        weights = [leaf.origin for leaf in recording.leaves if type(leaf) is Leaf]
        self._trained = [names[id(w)] for w in weights if id(w) in names and w.requires_grad]
        self._scalars, self._counts = lowering.scalars, lowering.counts
        self._formulas, self._twins = lowering.formulas, lowering.twins
        free = lowering.formulas.keys() | lowering.twins.keys()
        self._fixed = _getter([i for i in range(len(self._numbers)) if i not in free])
        self._fixed_numbers = self._fixed(self._numbers)

        memory = scopes[0].budget._memory(recording.device)
        text = lowering.text()
        del lowering
        dry_device = scopes[0].dry_device if any(map(is_weight, recording.leaves)) else ""
        spilled = (
            spilling.place if dry_device or not scopes[0].dry_device else "",
            spilling.weights,
            gradients,
        )
        given = text, self._name, held_bytes, prepaid_bytes, *spilled, dry_device
        path = disk.path_for(*given, memory.bytes(), str(recording.device))
        saved = None if dry_device else disk.read(path)
        if not saved:
            start = time.monotonic()
            with _progress(self._name), _in_python_words(), plain_pytorch(autograd=True):
                self._runner = _core.Runner.compiled(memory, *given)
            if dry_device or time.monotonic() - start <= SECONDS_WORTH_SAVING:
                return
            disk.write(path, saved := self._runner.save())
            del self._runner  # it lies scattered over the compiler's pages, and would keep them all
        self._runner = _core.Runner.loaded(memory, saved)
        memory.trim()

    def report(self) -> dict[str, Any]:
        """What `koilac inspect --json` gives, for the shapes of the step that made this plan."""
        report: dict[str, Any] = json.loads(self._runner.report())
        return report

    def html(self) -> str:
        """The report as one page, which needs no other file."""
        return self._runner.page()

    def __repr__(self) -> str:
        _, _, lines = self._runner.summary().rstrip().partition("\n")
        # The compiler does not know whose each gradient is.
        trained = ", ".join(sorted(self._trained)[:3]) + ", ..." * (len(self._trained) > 3)
        lines = re.sub(r": gradient0.*", lambda _: trained and f": {trained}", lines)
        return f"{self._name}\n{_advice(lines)}"

    def _repr_html_(self) -> str:
        # A frame keeps the page's style and script apart from the notebook's.
        return (
            f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(self.html())}" '
            'style="width: 100%; height: 48em; border: 0"></iframe>'
        )

    def _expected(self, shapes: Sequence[Sequence[int]], numbers: Numbers) -> list[Any] | None:
        """The only numbers that it serves for these leaves, and for the scalars in `numbers`."""
        extras = [()] * len(self._scalars) + [(0, numbers[i]) for i in self._counts]
        sizes = self._runner.sizes([*shapes, *extras])
        if sizes is None:
            return None
        expected = list(self._numbers)
        for position, formula in self._formulas.items():
            expected[position] = sizes[formula]
        for position, first in self._twins.items():
            expected[position] = numbers[first]
        return expected

    def _serves(self, recording: Recording) -> bool:
        numbers = recording.numbers
        if numbers == self._numbers:
            return True
        shapes = [leaf.type.shape for leaf in recording.leaves]
        return self._fixed(numbers) == self._fixed_numbers and (
            self._expected(shapes, numbers) == list(numbers)
        )

    def _run(
        self,
        leaves: list[Tensor],
        numbers: Numbers,
        held_bytes: int,
        prepaid: list[int],
        visit: Visit | None,
    ) -> list[Tensor]:
        with plain_pytorch(), _in_python_words():
            scalars = [torch.tensor(numbers[i], dtype=t, device="cpu") for i, t in self._scalars]
            counts = [torch.empty(0, numbers[i], dtype=torch.bool) for i in self._counts]
            inputs = [*leaves, *scalars, *counts]
            outputs, self.chunks = self._runner.run(inputs, held_bytes, prepaid, visit)
            for index, kind in self._gradients.items():
                if visit is None:
                    outputs[index] = _core.narrowed(outputs[index], TYPE_CODES[kind.dtype])
                else:  # the exchange has taken it, and nothing reads this
                    outputs[index] = Pages(kind.shape, kind.dtype).tensor
        return outputs


def _getter(positions: list[int]) -> Callable[[Numbers], Any]:
    return operator.itemgetter(*positions) if positions else len


def _advice(text: str) -> str:
    """The compiler's names koilac's flags."""
    text = text.replace("Compile with --spill DIR", "Pass a folder as `spill`")
    return re.sub(r"--(budget|optimizer) (\w+)", r'\1="\2"', text)


@contextlib.contextmanager
def _in_python_words() -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        raise BudgetError(_advice(str(error)), error.required_bytes) from None


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    """One line on a terminal, which is wiped afterwards."""

    def show() -> None:
        start, wait = time.monotonic(), SECONDS_BEFORE_PROGRESS
        while not done.wait(wait):
            stream.write(f"\rkoila: planning {name!r}, {time.monotonic() - start:.0f} s")
            stream.flush()
            wait = 1.0
        if wait != SECONDS_BEFORE_PROGRESS:
            stream.write("\r\x1b[K")

    stream, done = sys.stderr, threading.Event()
    if stream is None or not stream.isatty():
        yield
        return
    thread = threading.Thread(target=show)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
