"""Memory that fitted modules share, and what each of them holds in it between runs."""

import functools
import threading
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from koila import _core
from koila._errors import Error
from koila._graph.keys import plain_pytorch
from koila._graph.values import Value

OPTIMIZER_COPIES = {"none": 0, "sgd": 0, "momentum": 1, "adam": 2}
HOST = "host"
LEAST_SPILLED_BYTES = 16 << 10  # a smaller tensor is not worth a transfer


class Spilling(NamedTuple):
    """What a step keeps outside its budget."""

    place: str = ""  # a folder, or HOST
    weights: tuple[int, ...] = ()  # the positions of the leaves that lie there, if they are weights
    gradients: bool = False


class Budget:
    """Bytes, a size such as "512MiB", a share of the free memory such as "80%", or "auto".

    It is measured at its first use, on the device of that call. Several modules may share one.
    """

    def __init__(self, size: int | str = "auto") -> None:
        self.size = str(size)
        if problem := _core.budget_problem(self.size):
            raise Error(problem.replace("--budget", "the budget"))
        self._memories: dict[torch.device, _core.Memory] = {}
        self._scopes: weakref.WeakSet[Scope] = weakref.WeakSet()
        self._kept: weakref.WeakSet[Value] = weakref.WeakSet()
        self._families: dict[Any, Any] = {}  # of plans, by their recordings' keys
        self._lock = threading.RLock()

    @property
    def bytes(self) -> int:
        """What the size came to, over the devices that have been used."""
        return sum(memory.bytes() for memory in self._memories.values())

    @property
    def held_bytes(self) -> int:
        """What is held now: weights, gradients, the optimiser's room and kept values."""
        return sum(self._held(device) for device in self._memories)

    @property
    def peak_bytes(self) -> int:
        """The most that has been held, as the allocator counted it."""
        return sum(memory.peak_bytes() for memory in self._memories.values())

    def trim(self) -> None:
        """Gives the memory that is kept warm between calls back to the system."""
        for memory in self._memories.values():
            memory.trim()

    def __repr__(self) -> str:
        return f"koila.Budget({self.size!r})"

    def __deepcopy__(self, memo: object) -> "Budget":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return budget_for, (self.size,)

    @property
    def _is_relative(self) -> bool:
        text = self.size.strip().lower()
        return text == "auto" or text.endswith("%")

    def _memory(self, device: torch.device) -> _core.Memory:
        with self._lock:
            if device not in self._memories:
                # They have left the free memory already, and the budget will count them.
                # One that may spill on the CPU may as well be a mapping of a larger file.
                scopes = [s for s in self._scopes if not s.spill or device.type != "cpu"]
                weights = {w for scope in scopes for w in scope.module.parameters()}
                resident = sum(weight.nbytes for weight in weights if weight.device == device)
                self._memories[device] = _core.Memory(self.size, str(device), resident)
            return self._memories[device]

    def _held(self, device: torch.device, but: Collection[int] = (), kept: bool = True) -> int:
        """Without the tensors at the addresses in `but`, which a run counts itself."""
        tensors: dict[int, int] = {}
        state: dict[int, int] = {}
        with self._lock, plain_pytorch():
            for scope in self._scopes:
                copies = scope.optimizer_copies()
                for weight in scope.weights.values():
                    if weight.device != device or (scope.spill and _core.is_mapped(weight)):
                        continue
                    tensors[weight.data_ptr()] = weight.nbytes
                    if weight.requires_grad:
                        state[id(weight)] = max(state.get(id(weight), 0), copies * weight.nbytes)
                        if type(gradient := weight.grad) is Tensor and not gradient.is_sparse:
                            tensors[gradient.data_ptr()] = gradient.nbytes
            for tensor in self._kept_tensors() if kept else ():
                if tensor.device == device and not _core.is_mapped(tensor):
                    tensors[tensor.data_ptr()] = tensor.nbytes
        return sum(state.values()) + sum(n for address, n in tensors.items() if address not in but)

    def _room(self, device: torch.device) -> int:
        """For a step's own work."""
        return self._memory(device).bytes() - self._held(device, kept=False)

    def _kept_tensors(self) -> Iterator[Tensor]:
        for value in self._kept:
            tensors = value.tensor if type(value.tensor) is list else [value.tensor]
            yield from (tensor for tensor in tensors if tensor is not None)

    def _evict(self, but: Collection[Value]) -> bool:
        """Drops the kept values that can be made again. False if there are none."""
        kept = set(self._kept).difference(but)
        evicted = [
            each for each in kept if each.inputs and each.tensor is not None and not each.pinned
        ]
        for value in evicted:
            value.tensor = None
        return bool(evicted)


class Scope:
    """What one `koila.fit` records for. Its values refer to it, and so find their budget."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        budget: Budget,
        optimizer: str | int | None,
        batch_axes: Mapping[str, int | None],
        spill: str = "",
        device: torch.device | None = None,
    ) -> None:
        """`optimizer` may be the number of its tensors for each weight. `device` is the GPU that
        runs a module which stays on the host."""
        self.spill, self.device = spill, device
        self.shares: dict[int, Any] = {}  # of a sharded module, by their numbers in the exchange
        self.dry_device = ""  # that a dry run plans for, though its tensors are on the CPU
        self.spills_gradients = False
        self.name, self.module, self.budget = name, module, budget
        self.optimizer, self.batch_axes = optimizer, batch_axes
        self.weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.trains = False
        self.log: Any = None  # of the thread that called it last
        self.plans: list[Any] = []  # the latest first
        self.unrun: list[Value] = []  # the last call's results, until a plan has run
        self.arguments: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.views: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        with budget._lock:
            budget._scopes.add(self)

    def optimizer_copies(self, trains: bool = False) -> int:
        if not (trains or self.trains):
            return 0
        if isinstance(self.optimizer, int):
            return self.optimizer
        usual = "adam" if self.budget._is_relative else "none"
        return OPTIMIZER_COPIES[self.optimizer or usual]

    def __reduce__(self) -> tuple[object, ...]:
        if self.shares:
            raise Error("a sharded module cannot be copied or pickled. Save its state_dict()")
        options = self.optimizer, self.batch_axes, self.spill, self.device
        return Scope, (self.name, self.module, self.budget, *options)


_shares: weakref.WeakValueDictionary[str, Budget] = weakref.WeakValueDictionary()


def budget_for(size: int | str | Budget) -> Budget:
    """Modules that ask for the same share of the free memory get one budget between them."""
    if isinstance(size, Budget):
        return size
    budget = Budget(size)
    return (
        _shares.setdefault(budget.size.strip().lower(), budget) if budget._is_relative else budget
    )


@functools.lru_cache(maxsize=8)
def lazy_scope(budget: int | str | Budget, optimizer: str | None) -> Scope:
    """For code that has no module. It outlives a step, so that the next one finds its plans."""
    return Scope("koila.lazy", nn.Module(), budget_for(budget), optimizer, {})
