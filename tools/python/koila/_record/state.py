"""What one thread is recording."""

import threading
import weakref
from typing import Any

from koila._graph.leaves import Leaf
from koila._plans.budget import Scope


class Log:
    """What a thread has recorded and not run. A GPU's backward pass adds to it from another."""

    def __init__(self) -> None:
        self.tensors: list[weakref.ref[Any]] = []  # the deferred ones, oldest first
        self.weights: list[weakref.ref[Leaf]] = []  # read since the last backward pass
        self.unwatched: list[weakref.ref[Leaf]] = []  # until the outermost call ends
        self.writes: dict[Leaf, None] = {}  # that are pending
        self.earlier_writes: dict[Leaf, Any] = {}  # as they were before the last call
        self.lookahead: Any = None


class State(threading.local):
    def __init__(self) -> None:
        self.log = self.own_log = Log()
        self.depth = 0  # of calls of fitted modules, and of backward()
        self.scope: Scope | None = None  # of the outermost call
        self.last_scope: weakref.ref[Scope] | None = None
        self.last_start = 0  # the order of the first value of the last call
        # Calls on plain tensors are not recorded in this backward pass, or with -1, outside any.
        self.paused: int | None = None
        self.task = -1  # the last backward pass that has been seen
        self.flags = 0  # for the call that is being recorded


state = State()
