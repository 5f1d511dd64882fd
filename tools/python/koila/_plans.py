"""Finds the plan for a call, or makes one."""

import gc
import threading
from typing import Any

import torch

# torch.export would import these in the middle of a capture. Their objects would then lie among its
# garbage, and keep Python from giving that memory back.
import torch._inductor.ir
import torch.export._trace
from torch.fx.experimental import proxy_tensor

from koila import _core
from koila._calls import Call, Model
from koila._errors import BudgetError, CaptureError, warn
from koila._hazards import refuse_hooks_around_loss
from koila._plan import Memory, Plan
from koila._trace import FreeAxes

MAX_PLANS = 32
MANY_CAPTURES = 12
LARGE_GRAPH = 500  # nodes, whose garbage is worth the third of a second that collecting it takes

# While a module is captured, its weights are replaced by tensors with no data.
_capturing = threading.RLock()


class Plans:
    """The plans of one fitted module, the latest first."""

    def __init__(self, model: Model, memory: Memory) -> None:
        self.model, self.memory = model, memory
        self.kept: list[Plan] = []
        self._captures = 0
        self._first_shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        self._varying: dict[tuple[str, int], set[int]] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _capturing:
            call = self.model.call(args, kwargs)
            refuse_hooks_around_loss(self.model, call)
            if torch.compiler.is_exporting():  # this module is a part of another that is captured
                return self.model.run(call, call.given)
            plan = self._plan_for(call)
        try:
            return plan._run(call)
        except BudgetError:
            if plan._shapes == call.shapes:
                raise
        # A plan that is made for these very sizes may reach a lower floor.
        with _capturing:
            plan = self._make(call, "the size of a batch that no earlier plan could fit")
        return plan._run(call)

    def _plan_for(self, call: Call) -> Plan:
        causes = []
        for plan in self.kept:
            cause = plan._misfit(call)
            if cause is None:
                self.kept.remove(plan)
                self.kept.insert(0, plan)
                return plan
            causes.append(cause)
        self.kept = [plan for plan in self.kept if not plan._assumptions.is_obsolete()]
        return self._make(call, causes[0] if causes else "")

    def _make(self, call: Call, cause: str) -> Plan:
        free = self._free_axes(call)
        try:
            plan = Plan(self.model, self.memory, call, free)
        except CaptureError:
            if not any(free.values()):
                raise
            plan = None
        # Some code can only be captured for fixed sizes, and then each shape gets its own plan.
        plan = plan or Plan(self.model, self.memory, call, {})
        _release_capture(plan)
        self.kept = [plan, *self.kept[: MAX_PLANS - 1]]
        self._captures += 1
        if self._captures == MANY_CAPTURES:
            warn(
                f"{self.model.name} has been captured {MANY_CAPTURES} times, which is slow. What "
                f"changed last: {cause}. Pass what changes as a tensor, and pad to a few sizes"
            )
        return plan

    def _free_axes(self, call: Call) -> FreeAxes:
        """The batch, the length of rows of tokens, and whatever has been seen to vary."""
        free = {}
        for name, shape in call.shapes.items():
            first = self._first_shapes.setdefault((name, len(shape)), shape)
            axes = self._varying.setdefault((name, len(shape)), set())
            axes.update(axis for axis, size in enumerate(shape) if size != first[axis])
            if len(shape) == 2 and not call.tensors[name].is_floating_point():
                axes.update((0, 1))
            if (batch := self.model.batch_axes.get(name, 0)) in range(len(shape)):
                axes.add(batch or 0)
            free[name] = axes
        return free


def _release_capture(plan: Plan) -> None:
    """The graph and its fake tensors would otherwise stay in the process, beside the budget."""
    # torch.export keeps its last graph's nodes here.
    getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
    if plan._nodes >= LARGE_GRAPH:
        gc.collect()
    _core.trim_heap()
