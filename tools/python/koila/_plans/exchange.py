"""Gathers a sharded weight while a plan reads it, and sums its gradient into the ranks' shares.

Ranks may run different plans, since their batches differ. So they go in rounds: each says what it
wants or has ready, and all serve all. One that has finished goes on serving until the rest have.
"""

import enum
import mmap
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from koila._errors import Error
from koila._graph.keys import plain_pytorch
from koila._graph.leaves import Leaf
from koila._graph.recording import Recording
from koila._graph.values import Value


class Progress(enum.IntEnum):
    WORKING = 0
    RUN_DONE = 1
    CALL_DONE = 2  # of the model, with no backward pass to follow
    WAITING = 3  # for all ranks, at the start or the end of a backward pass


class Pages:
    """A tensor that takes memory only between a write and `drop`. No budget counts it."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        count = torch.Size(shape).numel()
        self._memory = mmap.mmap(-1, max(count, 1) * dtype.itemsize, mmap.MAP_PRIVATE)
        self.tensor = torch.frombuffer(self._memory, dtype=dtype)[:count].view(tuple(shape))

    def drop(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)


class Share:
    """This rank's rows of one weight. Every rank has all of a weight with no dimensions."""

    def __init__(self, name: str, parameter: Any) -> None:
        self.name, self.parameter = name, parameter
        self.whole = Pages(parameter.shape, parameter.dtype)
        self.origin = nn.Parameter(self.whole.tensor, requires_grad=False)
        self.is_gathered = False
        self.sums: Tensor | None = None  # of this backward pass


def rows_of(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """As DTensor divides them."""
    if not whole.dim():
        return whole
    step = -(-len(whole) // ranks)
    return whole[rank * step : (rank + 1) * step]


def _accumulate(weight: Any, sums: Tensor) -> None:
    with plain_pytorch():
        local = sums.to(weight.dtype)
        if weight.grad is not None:
            weight.grad._local_tensor.add_(local)
            return
    layout = {"shape": weight.shape, "stride": weight.stride()}
    weight.grad = type(weight).from_local(local, weight.device_mesh, weight.placements, **layout)


class Exchange:
    def __init__(self) -> None:
        self.group: Any = None
        self.shares: list[weakref.ref[Share]] = []  # in the same order on every rank
        self.leaves: weakref.WeakKeyDictionary[Value, tuple[int, int]] = weakref.WeakKeyDictionary()
        self.gradients: dict[Value, tuple[int, Tensor]] = {}  # that this pass has recorded
        self.given: set[Value] = set()  # those of them that have gone to the other ranks
        self.scopes: weakref.WeakSet[Any] = weakref.WeakSet()
        self.hides_loss = False  # it has its elements, and no longer shows what it is a mean of
        self.portion: float | None = None  # of the global loss that this rank's is
        self.awaits_backward = False
        self.runs = 0  # that this rank has made with the others

    def leaf_for(self, number: int) -> Leaf:
        """Only a plan may read it."""
        share = self._share(number)
        leaf = Leaf(share.origin, None)
        self.leaves[leaf] = number, share.parameter._version
        return leaf

    def expire(self, leaves: Sequence[Value] | None = None) -> None:
        """No plan may read these from here on, or by default any, since the weights may change."""
        for leaf in self.leaves if leaves is None else filter(self.leaves.__contains__, leaves):
            assert type(leaf) is Leaf
            leaf.stale = True

    def reads(self, leaves: Sequence[Value]) -> bool:
        return bool(self.shares) and any(leaf in self.leaves for leaf in leaves)

    def takes(self, recording: Recording) -> list[int]:
        """The positions of the roots that are shares' gradients."""
        roots = recording.roots if self.gradients else ()
        return [position for position, root in enumerate(roots) if root in self.gradients]

    def joins(self, recording: Recording) -> bool:
        return self.reads(recording.leaves) or bool(self.takes(recording))

    def serve(self, until: Progress, vote: bool = False) -> bool:
        """Returns whether any rank votes."""
        while True:
            least, voted = self._round((), {}, until, vote)
            if least >= until:
                return voted

    def end_backward(self) -> None:
        if lost := self.gradients.keys() - self.given:
            name = self._share(self.gradients[lost.pop()][0]).name
            self.abandon()
            raise Error(f"the gradient of {name} was read before the ranks had summed it")
        self.gradients, self.given, self.portion, self.awaits_backward = {}, set(), None, False
        self.serve(Progress.WAITING)
        self.expire()
        for share in filter(None, (each() for each in self.shares)):
            if (sums := share.sums) is not None:
                share.sums = None
                _accumulate(share.parameter, sums)

    def abandon(self) -> None:
        """What a failed pass has summed is dropped."""
        self.gradients, self.given, self.portion = {}, set(), None
        for share in filter(None, (each() for each in self.shares)):
            share.sums = None

    def _share(self, number: int) -> Share:
        share = self.shares[number]()
        if share is None:
            raise Error("another rank uses a sharded model that this one has deleted")
        return share

    def _round(
        self,
        wanted: Collection[int],
        ready: Mapping[int, Tensor],
        own: Progress,
        vote: bool = False,
    ) -> tuple[int, bool]:
        """Returns the least progress among the ranks, and whether any votes."""
        count = len(self.shares)
        flags = bytearray(2 * count + 2)
        for position in (*wanted, *(count + number for number in ready)):
            flags[position] = 1
        flags[-2:] = vote, max(Progress) - own
        with plain_pytorch():
            dist.all_reduce(
                torch.frombuffer(flags, dtype=torch.uint8), dist.ReduceOp.MAX, self.group
            )
            for position in (i for i in range(2 * count) if flags[i]):
                if position < count:
                    self._gather(self._share(position), position in wanted)
                else:
                    self._reduce(self._share(position - count), ready.get(position - count))
        return max(Progress) - flags[-1], bool(flags[-2])

    def _gather(self, share: Share, keeps: bool) -> None:
        whole, ranks = share.whole.tensor, dist.get_world_size()
        rows_of(whole, dist.get_rank(), ranks).copy_(share.parameter._local_tensor)
        for rank in range(ranks if whole.dim() else 0):
            if (rows := rows_of(whole, rank, ranks)).numel():
                dist.broadcast(rows.view(-1).view(torch.uint8), rank, self.group)
        share.is_gathered |= keeps
        if not share.is_gathered:
            share.whole.drop()

    def _reduce(self, share: Share, given: Tensor | None) -> None:
        dtype = torch.promote_types(share.origin.dtype, torch.float32)
        whole = Pages(share.origin.shape, dtype).tensor if given is None else given
        dist.all_reduce(whole, group=self.group)
        rows = rows_of(whole, dist.get_rank(), dist.get_world_size())
        if share.sums is None:
            share.sums = Pages(rows.shape, dtype).tensor
        share.sums.add_(rows)


exchange = Exchange()


class Visit:
    """One run of a plan that reads shares. The runtime calls it between its outermost steps."""

    def __init__(self, recording: Recording) -> None:
        self._leaves, self._roots = recording.leaves, recording.roots
        self._held: set[int] = set()

    def __call__(self, needed: Sequence[int], finished: Mapping[int, Tensor]) -> None:
        """They are positions among the plan's inputs and outputs."""
        numbers = set()
        for leaf in (self._leaves[each] for each in needed):
            if leaf in exchange.leaves:
                number, version = exchange.leaves[leaf]
                if (share := exchange._share(number)).parameter._version != version:
                    raise Error(f"{share.name} has changed since the call that this result is of")
                numbers.add(number)
        self._keep(numbers)
        if finished and exchange.portion is None:
            raise Error("a sharded model needs loss.backward(), to weigh the ranks' losses")
        if exchange.given.intersection(self._roots[each] for each in finished):
            raise Error("a sharded step failed after it had given gradients to other ranks")
        exchange.given.update(self._roots[each] for each in finished)

        ready: dict[int, Tensor] = {}
        for position, gradient in finished.items():
            number = exchange.gradients[self._roots[position]][0]
            # A mean over nothing is NaN, and has no part in the global one.
            gradient.mul_(exchange.portion) if exchange.portion else gradient.zero_()
            ready[number] = ready[number].add_(gradient) if number in ready else gradient
        wanted, self._held = numbers - self._held, numbers
        if wanted or ready:
            exchange._round(wanted, ready, Progress.WORKING)

    def __enter__(self) -> "Visit":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._keep(set())
        exchange.runs += 1
        if kind is None:
            exchange.serve(Progress.RUN_DONE)

    def _keep(self, numbers: set[int]) -> None:
        for share in map(exchange._share, self._held - numbers):
            share.is_gathered = False
            share.whole.drop()
        self._held &= numbers
