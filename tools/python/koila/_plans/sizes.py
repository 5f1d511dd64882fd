"""Guesses formulas for the integers that differ between recordings of one structure.

A column is the values that one integer has had. Most are a size of a tensor that came earlier, or
simple arithmetic on such sizes. A guess is safe, since every later recording is checked against it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from koila._plans.program import Program, Var

Column = tuple[Any, ...]

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "mul": lambda a, b: a * b,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
}
MAX_KNOWN_IN_PAIRS = 64


def varies(column: Column) -> bool:
    return len(set(column)) > 1


class Sizes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[Column, tuple[Var, int] | Var] = {}

    def learn(self, x: Var, columns: Iterable[Column]) -> None:
        for dim, column in enumerate(columns):
            if x.number is not None and varies(column):
                self._known.setdefault(column, (x, dim))

    def find(self, column: Column) -> Var | None:
        if column not in self._known:
            for name, a, b in self._formulas(column):
                self._known[column] = self._program.op(name, self=self._get(a), other=self._get(b))
                break
            else:
                return None
        found: Var = self._get(column)
        return found

    def _get(self, term: Column | int) -> Any:
        if isinstance(term, int):
            return term
        known = self._known[term]
        if not isinstance(known, Var):
            known = self._known[term] = self._program.size(*known)
        return known

    def _formulas(self, column: Column) -> Iterator[tuple[str, Column | int, Column | int]]:
        """The likeliest first."""
        known = list(self._known)
        for other in known:
            if all(other) and all(n == column[0] // other[0] * m for n, m in zip(column, other)):  # noqa: B905
                yield "mul", other, column[0] // other[0]
        for name, function in ARITHMETIC.items():
            for a, b in itertools.product(known[:MAX_KNOWN_IN_PAIRS], repeat=2):
                if tuple(map(function, a, b)) == column:
                    yield name, a, b
        for name in ("add", "floordiv", "sub"):
            for other in known:
                pairs = list(zip(column, other, strict=True))
                if name == "add" and len({n - m for n, m in pairs}) == 1:
                    yield name, other, column[0] - other[0]
                if name == "sub" and len({n + m for n, m in pairs}) == 1:
                    yield name, column[0] + other[0], other
                divisor = max(other) // max(*column, 1)
                if name == "floordiv" and divisor and all(n == m // divisor for n, m in pairs):
                    yield name, other, divisor
