"""The compiled part, with its types. C++ objects come as capsules, which the classes here hold."""

import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import _koila_launcher
from torch import Tensor


def _load() -> ModuleType:
    path = _koila_launcher.adapter() / "_native.abi3.so"
    spec = importlib.util.spec_from_file_location("koila._native", path)
    assert spec is not None
    try:
        return importlib.util.module_from_spec(spec)
    except ImportError as error:
        if "undefined symbol" in str(error):
            raise _koila_launcher.cannot_serve() from None
        raise


_native = _load()
FILE = str(_native.__file__)

budget_problem: Callable[[str], str] = _native.budget_problem
checksum: Callable[[Tensor], str] = _native.checksum
is_borrowed: Callable[[Tensor], bool] = _native.is_borrowed
attach: Callable[[Tensor, Tensor, bool], None] = _native.attach
restride: Callable[[Tensor, Sequence[int], Sequence[int], int], None] = _native.restride
file_tensor: Callable[[str, int], Tensor] = _native.file_tensor
blank_tensor: Callable[[int], Tensor] = _native.blank_tensor
is_mapped: Callable[[Tensor], bool] = _native.is_mapped
evict: Callable[[Tensor], None] = _native.evict
narrowed: Callable[[Tensor, int], Tensor] = _native.narrowed  # to a c10::ScalarType


class FileAllocations:
    def __init__(self, folder: str, reserved: Sequence[int]) -> None:
        self._held = _native.file_allocations(folder, reserved)


class Memory:
    def __init__(self, size: str, device: str, resident_bytes: int) -> None:
        self.held = _native.memory(size, device, resident_bytes)

    def bytes(self) -> int:
        return int(_native.memory_bytes(self.held))

    def peak_bytes(self) -> int:
        return int(_native.memory_peak_bytes(self.held))

    def trim(self) -> None:
        _native.memory_trim(self.held)

    def run(self, work: Callable[[], list[Any]], held_bytes: int) -> list[Any] | None:
        results: list[Any] | None = _native.memory_run(self.held, work, held_bytes)
        return results


class Runner:
    def __init__(self, held: object) -> None:
        self._held = held

    @classmethod
    def compiled(cls, memory: Memory, *arguments: object) -> "Runner":
        """The arguments are those of RecordedPlan's constructor."""
        return cls(_native.compile_plan(memory.held, *arguments))

    @classmethod
    def loaded(cls, memory: Memory, saved: bytes) -> "Runner":
        return cls(_native.load_plan(memory.held, saved))

    def save(self) -> bytes:
        return bytes(_native.save_plan(self._held))

    def sizes(self, shapes: Sequence[Sequence[int]]) -> list[int] | None:
        sizes: list[int] | None = _native.plan_sizes(self._held, shapes)
        return sizes

    def run(
        self,
        inputs: list[Tensor],
        held_bytes: int,
        prepaid: list[int],
        visit: Callable[[Sequence[int], dict[int, Tensor]], None] | None,
    ) -> tuple[list[Tensor], int]:
        outputs, chunks = _native.run_plan(self._held, inputs, held_bytes, prepaid, visit)
        return outputs, chunks

    def summary(self) -> str:
        return str(_native.plan_summary(self._held))

    def report(self) -> str:
        return str(_native.plan_report(self._held))

    def page(self) -> str:
        return str(_native.plan_page(self._held))
