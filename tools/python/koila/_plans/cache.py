"""Finds the plan for a recording, or makes one, and runs it."""

import re
from collections import deque
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from koila import _core
from koila._errors import BudgetError, Error, place_text, warn
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf
from koila._graph.recording import Recording, is_weight
from koila._graph.values import TRAINING, Value
from koila._plans.budget import HOST, LEAST_SPILLED_BYTES, Budget, Scope, Spilling
from koila._plans.exchange import Visit, exchange
from koila._plans.lowering import Sample
from koila._plans.plan import Numbers, Plan
from koila._plans.program import NotPlanned

MAX_FAMILIES = 64
MAX_PLANS = 32  # of a family, and that a module lists
MAX_SAMPLES = 16
MANY_COMPILES = 12


class Planned(BaseException):
    """Ends a dry run. Its argument is the plan."""


class Family:
    """The recordings that have one key, and their plans, the latest first."""

    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.plans: list[Plan] = []
        self.compiles = 0

    def observe(self, recording: Recording) -> None:
        sample = Sample.of(recording)
        if sample in self.samples:
            self.samples.remove(sample)
        self.samples.append(sample)


class Account:
    """Whose budget a run takes, and what that holds beside it."""

    def __init__(self, scopes: Sequence[Scope], leaves: Sequence[Value], device: torch.device):
        # Of several budgets, a step takes the one with the most room. Each counts its own weights.
        budgets = list(dict.fromkeys(scope.budget for scope in scopes))
        self.budget = max(budgets, key=lambda b: b._room(device)) if budgets[1:] else budgets[0]
        self.scopes = sorted(scopes, key=lambda scope: scope.budget is not self.budget)
        self.memory = self.budget._memory(device)
        self.spilling = spilling_of(self.scopes, leaves, device)
        self.prepaid: list[int] = []
        for index, leaf in enumerate(leaves):
            if type(leaf) is not Leaf:
                self.budget._kept.add(leaf)
            elif leaf.is_weight and leaf not in exchange.leaves:
                owner = leaf.owner if leaf.owner in scopes else self.scopes[0]
                owner.weights[id(leaf.origin)] = leaf.origin
                is_held = leaf.type.device == device and index not in self.spilling.weights
                if owner.budget is not self.budget and is_held:
                    self.prepaid.append(index)
        self.prepaid_bytes = sum(leaves[index].type.nbytes for index in self.prepaid)
        with plain_pytorch():
            self.held_bytes = self.budget._held(device, {each.tensor.data_ptr() for each in leaves})


def spilling_of(scopes: Sequence[Scope], leaves: Sequence[Value], device: torch.device) -> Spilling:
    place = next((scope.spill for scope in scopes if scope.spill), "")
    if not place or (place == HOST and device.type == "cpu" and not scopes[0].dry_device):
        return Spilling()
    with plain_pytorch():
        outside = [
            (index, leaf)
            for index, leaf in enumerate(leaves)
            if type(leaf) is Leaf and (leaf in exchange.leaves or _is_outside(leaf, device))
        ]
        trains = any(leaf.is_weight and leaf.origin.requires_grad for _, leaf in outside)
    return Spilling(place, tuple(index for index, _ in outside), trains)


def _is_outside(leaf: Leaf, device: torch.device) -> bool:
    is_large = leaf.dense and leaf.type.nbytes >= LEAST_SPILLED_BYTES
    return (
        is_large and leaf.tensor.is_cpu and (device.type != "cpu" or _core.is_mapped(leaf.tensor))
    )


def scopes_of(recording: Recording) -> list[Scope]:
    scopes = list(dict.fromkeys(value.scope for value in recording.slots if value.scope))
    for scope in scopes if recording.gradients else ():
        scope.trains = scope.trains or any(root.flags & TRAINING for root in recording.roots)
    return scopes


def family_of(budget: Budget, key: Hashable) -> Family:
    family: Family = budget._families.pop(key, None) or Family()
    budget._families[key] = family
    if len(budget._families) > MAX_FAMILIES:
        del budget._families[next(iter(budget._families))]
    return family


def plan_for(recording: Recording, account: Account) -> Plan:
    family = family_of(account.budget, recording.key)
    for plan in family.plans:
        if (
            is_tuned(plan, account)
            and plan._exchanged == exchange.takes(recording)
            and plan._serves(recording)
            and not _outgrows(recording, plan, account)
        ):
            return plan
    return _compile(recording, account, family)


def is_tuned(plan: Plan, account: Account) -> bool:
    """Its schedules were chosen for about the room that there is."""
    is_near = abs(plan._held_bytes - account.held_bytes) <= account.memory.bytes() // 8
    return is_near and plan._spilling == account.spilling


def _outgrows(recording: Recording, plan: Plan, account: Account) -> bool:
    """A far larger step, which may not fit whole, would fall to the plan's slowest schedule."""
    if recording.input_bytes <= 2 * plan._input_bytes:
        return False
    return sum(node.type.nbytes for node in recording.nodes if node.type) > account.memory.bytes()


def run_planned(recording: Recording, account: Account) -> list[Tensor]:
    tensors = [leaf.tensor for leaf in recording.leaves]
    if account.scopes[0].dry_device and any(map(is_weight, recording.leaves)):
        raise _planned(recording, account)
    plan = plan_for(recording, account)

    def attempt() -> list[Tensor]:
        if not exchange.joins(recording):
            return run(plan, tensors, recording.numbers, account)
        _refuse_batch_statistics(recording)
        with Visit(recording) as visit:
            return run(plan, tensors, recording.numbers, account, visit)

    try:
        try:
            return attempt()
        except BudgetError:
            if plan._numbers == recording.numbers:
                raise
        # A plan that is made for these very sizes may reach a lower floor.
        plan = _compile(recording, account, family_of(account.budget, recording.key))
        return attempt()
    except BudgetError:
        raise
    except Error as error:
        node = _node_named(error, recording)
        raise Error(f"{error}{place_text(node.place if node else None)}") from None


def _refuse_batch_statistics(recording: Recording) -> None:
    for node in recording.nodes:
        if node.call and "batch_norm" in node.call.name:
            arguments = node.call.named()
            if arguments.get("training") or arguments.get("train"):
                raise Error(
                    "with shard=True, BatchNorm would see only this rank's samples. Put it in eval "
                    f"mode, or compile the model with koilac --ranks:{place_text(node.place)}"
                )


def _planned(recording: Recording, account: Account) -> BaseException:
    if not recording.gradients and any(root.flags & TRAINING for root in recording.roots):
        return Error(
            "a dry run has no weights, and this step needs a value that depends on them before "
            f"backward():{place_text(recording.roots[0].place)}"
        )
    return Planned(plan_for(recording, account))


def run(
    plan: Plan,
    tensors: list[Tensor],
    numbers: Numbers,
    account: Account,
    visit: Visit | None = None,
) -> list[Tensor]:
    outputs = plan._run(tensors, numbers, account.held_bytes, account.prepaid, visit)
    for scope in account.scopes:
        scope.plans = [plan, *(each for each in scope.plans if each is not plan)][:MAX_PLANS]
        scope.unrun = []
    return outputs


def _compile(recording: Recording, account: Account, family: Family) -> Plan:
    def compiled(samples: Sequence[Sample]) -> Plan:
        held, prepaid = account.held_bytes, account.prepaid_bytes
        return Plan(recording, samples, account.scopes, held, prepaid, account.spilling)

    family.observe(recording)
    try:
        plan = compiled(family.samples) if len(family.samples) > 1 else None
    except (Error, NotPlanned):  # some operators take only fixed sizes
        plan = None
    try:
        plan = plan or compiled([family.samples[-1]])
    except BudgetError:
        raise
    except Error as error:
        node = _node_named(error, recording)
        if node is None:
            raise
        raise NotPlanned(recording.slots[node], str(error)) from None
    family.plans = [plan, *family.plans][:MAX_PLANS]
    family.compiles += 1
    if family.compiles == MANY_COMPILES and any(map(is_weight, recording.leaves)):
        warn(
            f"{plan._name} has been planned {MANY_COMPILES} times, which is slow. A number or a "
            "size keeps changing where a plan needs it fixed. Pad to a few sizes, and pass a "
            "changing number as a tensor"
        )
    return plan


def _node_named(error: Error, recording: Recording) -> Value | None:
    """The compiler names a node by its operator and slot. A folder's name may look alike."""
    text, values = str(error), list(recording.slots)
    for name, slot in re.findall(r"/([^/\s]+)#(\d+)", text):
        if int(slot) < len(values):
            value = values[int(slot)]
            if name == "result" or (value.call and name in value.call.name):
                return value
    return None
