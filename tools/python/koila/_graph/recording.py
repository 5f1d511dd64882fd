"""All that some values depend on, in the order in which it was recorded."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence

import torch

from koila._graph.leaves import Leaf
from koila._graph.values import COSTLY, Item, Value

by_order = operator.attrgetter("order")


class Recording:
    """Recordings with one `key` differ only in their `numbers` and in their leaves' elements."""

    def __init__(self, roots: Sequence[Value], gradients: int = 0, use_kept: bool = True) -> None:
        """The first roots may be `gradients`. Without `use_kept`, kept values are made again."""
        self.roots, self.gradients = list(roots), gradients
        nodes, leaves, seen, stack = [], [], set(roots), list(dict.fromkeys(roots))
        while stack:
            value = stack.pop()
            if type(value) is Item and value.inputs and value.inputs[0].tensor is not None:
                value.tensor, value.inputs = value.inputs[0].tensor[value.index], ()
            if value.tensor is not None and (
                not value.inputs or (use_kept and value.flags & COSTLY)
            ):
                leaves.append(value)
                continue
            nodes.append(value)
            for each in value.inputs:
                if each not in seen:
                    seen.add(each)
                    stack.append(each)
        self.nodes: list[Value] = sorted(nodes, key=by_order)
        self.leaves: list[Value] = leaves  # in the order of the search, which the key decides

    @functools.cached_property
    def slots(self) -> dict[Value, int]:
        return dict(zip((*self.leaves, *self.nodes), itertools.count()))

    @functools.cached_property
    def key(self) -> Hashable:
        slot, nodes = self.slots.__getitem__, self.nodes
        return (
            tuple(map(_structure_of, self.leaves)),
            tuple([node.call.structure if node.call else ~node.index for node in nodes]),
            tuple(map(slot, itertools.chain.from_iterable([node.inputs for node in nodes]))),
            tuple(map(slot, self.roots)),
            self.gradients,
        )

    @functools.cached_property
    def numbers(self) -> tuple[int | float, ...]:
        sizes = [leaf.type.shape for leaf in self.leaves]
        return tuple(
            itertools.chain(*sizes, *[node.call.numbers for node in self.nodes if node.call])
        )

    @functools.cached_property
    def device(self) -> torch.device:
        devices = {value.type.device for value in (*self.leaves, *self.roots)}
        devices.update(root.scope.device for root in self.roots if root.scope and root.scope.device)
        return max(devices, key=lambda device: (device.type != "cpu", -(device.index or 0)))

    @functools.cached_property
    def input_bytes(self) -> int:
        return sum(leaf.type.nbytes for leaf in self.leaves if not is_weight(leaf))

    def number_ranges(self) -> dict[Value, range]:
        """Where each leaf's sizes, and each call's numbers, lie among `numbers`."""
        counts = [len(leaf.type.shape) for leaf in self.leaves]
        counts += [len(node.call.numbers) if node.call else 0 for node in self.nodes]
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return dict(zip(self.slots, itertools.starmap(range, bounds), strict=True))


def is_weight(value: Value) -> bool:
    return type(value) is Leaf and value.is_weight


def batch_axis_of(value: Value) -> int | None:
    if type(value) is Leaf:
        return value.batch_axis
    return 0 if value.type.shape else None


def _structure_of(leaf: Value) -> Hashable:
    """A size of 1 broadcasts, so it never stands for another size."""
    kind = leaf.type
    if is_weight(leaf):
        return kind
    return kind.dtype, kind.device, batch_axis_of(leaf), *[min(size, 2) for size in kind.shape]
