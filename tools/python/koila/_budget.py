"""Memory that fitted modules share."""

import weakref
from typing import Self

import torch

from koila import _core
from koila._errors import Error


class Budget:
    """Bytes, a size such as "512MiB", a share of the free memory such as "80%", or "auto".

    It is measured at its first use, on the device of that call. Several modules may share one.
    """

    def __init__(self, size: int | str = "auto") -> None:
        self.size = str(size)
        if problem := _core.budget_problem(self.size):
            raise Error(problem.replace("--budget", "the budget"))
        self._lenders: dict[torch.device, _core.Lender] = {}

    @property
    def bytes(self) -> int:
        """What the size came to, over the devices that have been used."""
        return sum(lender.bytes() for lender in self._lenders.values())

    @property
    def held_bytes(self) -> int:
        """What is held now: weights, gradients, the optimiser's room and calls in progress."""
        return sum(lender.held_bytes() for lender in self._lenders.values())

    @property
    def peak_bytes(self) -> int:
        """The most that has been held, as the allocator counted it."""
        return sum(lender.peak_bytes() for lender in self._lenders.values())

    def trim(self) -> None:
        """Gives the memory that is kept warm between calls back to the system."""
        for lender in self._lenders.values():
            lender.trim()

    def __repr__(self) -> str:
        return f"koila.Budget({self.size!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return budget_for, (self.size,)

    def _lender(self, device: torch.device, resident_bytes: int) -> _core.Lender:
        if device not in self._lenders:
            self._lenders[device] = _core.Lender(self.size, str(device), resident_bytes)
        return self._lenders[device]


_shares: weakref.WeakValueDictionary[str, Budget] = weakref.WeakValueDictionary()


def budget_for(size: int | str | Budget) -> Budget:
    """Modules that ask for the same share of the free memory get one budget between them."""
    if isinstance(size, Budget):
        return size
    budget = Budget(size)
    text = budget.size.strip().lower()
    return _shares.setdefault(text, budget) if text == "auto" or text.endswith("%") else budget
