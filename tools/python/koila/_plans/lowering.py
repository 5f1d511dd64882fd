"""From the recordings of one structure to one program, with symbols where their numbers differ."""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from koila._graph.calls import Call, is_number, is_variable
from koila._graph.leaves import Leaf
from koila._graph.recording import Recording, batch_axis_of, is_weight
from koila._graph.types import TensorType
from koila._graph.values import TRAINING, Value
from koila._plans.program import Arguments, Program, Var, encode
from koila._plans.rules import RULES
from koila._plans.sizes import Column, Sizes, varies

# The arguments that may be a tensor with no dimensions in the place of a number.
ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "pow")
SCALAR_ARGUMENTS = {
    **dict.fromkeys(ARITHMETIC, ("self", "other", "exponent")),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    **{"masked_fill": ("value",), "lerp": ("weight",)},
    **{"full": ("fill_value",), "scalar_tensor": ("s",)},
}
RESHAPES = ("view", "_unsafe_view", "reshape")
SAME_IMPORTER = {"unsafe_split": "split", "unsafe_split_with_sizes": "split_with_sizes"}


class Sample(NamedTuple):
    """All that differs between recordings of one structure."""

    numbers: tuple[int | float, ...]
    shapes: tuple[tuple[int, ...], ...]  # by slot

    @staticmethod
    def of(recording: Recording) -> "Sample":
        shapes = tuple(value.type.shape if value.type else () for value in recording.slots)
        return Sample(recording.numbers, shapes)


class Scalar(NamedTuple):
    """An input that stands for a number which changes."""

    position: int
    dtype: torch.dtype


@functools.cache
def _parameter_types(op: Any) -> dict[str, Any]:
    return {each.name: each.real_type for each in op._schema.arguments}


class Lowering:
    """The last sample is the recording's own. Throws NotPlanned for a call with no form here."""

    def __init__(
        self, recording: Recording, samples: Sequence[Sample], names: Mapping[int, str]
    ) -> None:
        # For the positions among the numbers that are free: which of the program's sizes each must
        # equal, or which earlier position.
        self.formulas: dict[int, int] = {}
        self.twins: dict[int, int] = {}
        self.scalars: list[Scalar] = []
        self.counts: list[int] = []  # positions of the sizes that are given by an empty input

        self._samples, self._recording = samples, recording
        self._program = p = Program()
        self._sizes = Sizes(p)
        self._inputs: list[dict[str, Any]] = []
        self._extras: tuple[list[dict[str, Any]], list[dict[str, Any]]] = [], []
        self._symbols: dict[Column, str] = {}
        self._scalar_inputs: dict[tuple[Column, torch.dtype], tuple[Var, int]] = {}
        self._checked: dict[Var, int] = {}
        self._taken: set[str] = set()
        self._vars: dict[Value, Any] = {}
        p.differentiates = any(n.call and "_backward" in n.call.name for n in recording.nodes)

        ranges, modules = recording.number_ranges(), {}
        for leaf in recording.leaves:  # sizes are named after the arguments that have them
            if type(leaf) is Leaf and leaf.name:
                for axis, column in enumerate(self._shape_columns(leaf)):
                    self._symbols.setdefault(column, f"{leaf.name}_{axis}")
        for leaf in recording.leaves:
            modules[leaf] = self._declare(leaf, ranges[leaf], names)
        for node in recording.nodes:
            known = [each for each in node.inputs if modules[each]]
            weights = [e for e in known if is_weight(e) or any(map(is_weight, e.inputs[:1]))]
            modules[node] = modules[(weights or known)[0]] if known else ""
            self._lower(node, ranges[node], modules[node])
        self._outputs = [encode(self._vars[root]) for root in recording.roots]

    def text(self) -> str:
        head = {
            "inputs": [*self._inputs, *self._extras[0], *self._extras[1]],
            "outputs": self._outputs,
            "gradients": self._recording.gradients,
            "sizes": encode(list(self._checked)),
        }
        return "\n".join([json.dumps(head), *self._program.nodes])

    def _column(self, position: int) -> Column:
        return tuple(sample.numbers[position] for sample in self._samples)

    def _shape_columns(self, value: Value) -> list[Column]:
        slot = self._recording.slots[value]
        return list(zip(*(sample.shapes[slot] for sample in self._samples), strict=True))

    def _input(self, name: str, dtype: torch.dtype, columns: Sequence[Column]) -> tuple[Var, Any]:
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        dims = [
            [self._symbols.setdefault(c, f"{name}_{axis}") if varies(c) and c[-1] else "", c[-1]]
            for axis, c in enumerate(columns)
        ]
        x = self._program.variable()
        self._sizes.learn(x, columns)
        return x, {"variable": x.number, "name": name, "dtype": encode(dtype), "dims": dims}

    def _declare(self, leaf: Value, positions: range, names: Mapping[int, str]) -> str:
        """Returns the module that it belongs to."""
        name = (names.get(id(leaf.origin)) or leaf.name) if type(leaf) is Leaf else ""
        name = name or f"tensor{len(self._inputs)}"
        x, declared = self._input(name, leaf.type.dtype, self._shape_columns(leaf))
        weight = is_weight(leaf) or (type(leaf) is Leaf and id(leaf.origin) in names)
        self._inputs.append(declared | {"weight": weight, "batch": batch_axis_of(leaf)})
        self._vars[leaf] = x
        for dim, position in enumerate(positions):
            if varies(self._column(position)):
                self._check(position, self._program.size(x, dim))
        return name.rpartition(".")[0] if is_weight(leaf) else ""

    def _check(self, position: int, size: Var) -> Var:
        self.formulas[position] = self._checked.setdefault(size, len(self._checked))
        return size

    def _lower(self, node: Value, positions: range, module: str) -> None:
        p, call = self._program, node.call
        if call is None:
            parent = node.inputs[0]
            p.slot = self._recording.slots[parent]
            p.source = f"/{module}/result#{p.slot}"
            self._vars[node] = self._typed(node, self._vars[parent][node.index])
            return
        name = call.name.removeprefix("aten::")
        p.slot = self._recording.slots[node]
        p.source = f"/{module}/{name}#{p.slot}"
        p.dtype = next((each.dtype for each in call.results if each), None)
        p.rank = next((len(each.shape) for each in call.results if each), 0)
        p.operands = [each.type for each in node.inputs]
        inferred: list[tuple[int, int]] = []
        arguments = self._arguments(node, call, iter(positions), inferred)
        results = self._results(name, call, arguments)
        results += [None] * (len(call.results) - len(results))
        made = [Var(each and each.number, p.slot, name, arguments) for each in results]
        self._vars[node] = self._typed(node, made[0]) if call.single else made
        for position, dim in inferred:
            self._check(position, p.size(self._vars[node], dim))

    def _results(self, name: str, call: Call, arguments: Arguments) -> list[Any]:
        p = self._program
        if name in RULES:
            for each in call.op._schema.arguments:
                arguments.setdefault(each.name, each.default_value)
            made = RULES[name](p, arguments)
            return made if isinstance(made, list) else [made]
        number = arguments.get("fill_value", arguments.get("s"))
        if name in ("full", "scalar_tensor") and any(
            number is x for x, _ in self._scalar_inputs.values()
        ):
            return [p.op("expand", self=p.cast(number, p.dtype), size=arguments.get("size", []))]  # type: ignore[arg-type]
        name = SAME_IMPORTER.get(name, name)
        return (
            [p.op(name, **arguments)]
            if call.single
            else p.ops(name, len(call.results), **arguments)
        )

    def _typed(self, value: Value, x: Var) -> Var:
        """The importer and PyTorch must agree on each shape."""
        if x.number is None:
            return x
        kind = value.type
        typed = self._program.op("koila::expect", self=x, size=kind.shape, dtype=kind.dtype)
        if len(self._samples) > 1:
            self._sizes.learn(typed, self._shape_columns(value))
        return Var(typed.number, x.slot, x.op, x.arguments, bool(value.flags & TRAINING))

    def _arguments(
        self, node: Value, call: Call, positions: Iterator[int], inferred: list[tuple[int, int]]
    ) -> Arguments:
        name = call.name.removeprefix("aten::")
        operands = (self._vars[each] for each in node.inputs)
        parameters = _parameter_types(call.op)

        def lowered(key: str, value: Any) -> Any:
            if type(value) is TensorType:
                return next(operands)
            if not (is_variable(value) and is_number(parameters[key])):
                return value
            position = next(positions)
            if not varies(self._column(position)):
                return value
            if key in SCALAR_ARGUMENTS.get(name, ()):
                return self._scalar(position, node)
            is_setting = name in RULES and parameters[key].kind() == "NumberType"
            return value if isinstance(value, float) or is_setting else self._size(position)

        arguments = {}
        for key, value in call.named().items():
            if type(value) is not list:
                arguments[key] = lowered(key, value)
            elif name in RESHAPES and len(self._samples) > 1:
                arguments[key] = self._new_shape(node, value, positions, inferred)
            else:
                arguments[key] = [lowered(key, each) for each in value]
        return arguments | ({"seed": next(operands)} if call.seeded else {})

    def _new_shape(
        self,
        node: Value,
        sizes: list[int],
        positions: Iterator[int],
        inferred: list[tuple[int, int]],
    ) -> list[Any]:
        """In the operand's own sizes, so that the compiler can follow an index through it."""
        x, own = self._vars[node.inputs[0]], self._shape_columns(node.inputs[0])
        shape: list[Any] = list(sizes)
        unknown = []
        for dim, position in enumerate([next(positions) for _ in sizes]):
            if (column := self._column(position)) in own and varies(column):
                shape[dim] = self._check(position, self._program.size(x, own.index(column)))
            elif varies(column):
                unknown.append((position, dim))
        if unknown and -1 not in sizes:
            inferred.append(unknown.pop())
            shape[inferred[0][1]] = -1
        for position, dim in unknown:
            shape[dim] = self._size(position)
        return shape

    def _size(self, position: int) -> Var | int:
        column = self._column(position)
        size = self._sizes.find(column)
        if size is None and min(column) >= 1:
            _, declared = self._input(f"size{len(self.counts)}", torch.bool, [(0,), column])
            self._extras[1].append(declared)
            self.counts.append(position)
            size = self._sizes.find(column)
        return int(column[-1]) if size is None else self._check(position, size)

    def _scalar(self, position: int, node: Value) -> Var:
        column = self._column(position)
        doubles = any(each.type.dtype == torch.float64 for each in (node, *node.inputs))
        dtype = torch.float64 if doubles else torch.float32
        key = column, torch.int64 if isinstance(column[-1], int) else dtype
        if key not in self._scalar_inputs:
            x, declared = self._input(f"number{len(self.scalars)}", key[1], [])
            self._extras[0].append(declared)
            self.scalars.append(Scalar(position, key[1]))
            self._scalar_inputs[key] = x, position
        x, self.twins[position] = self._scalar_inputs[key]
        return x
