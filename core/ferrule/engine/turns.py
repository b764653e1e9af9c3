"""Shares an engine among threads. It has no thread of its own: whoever waits for something takes
the steps, for everyone."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ferrule.errors import FerruleError
from ferrule.scheduler import Guard

P = ParamSpec("P")
T = TypeVar("T")


class Turns:
    """First come, first served, which a lock does not promise."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._changed = threading.Condition()
        self._queue: list[int] = []

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        results: list[T] = []
        self.unless(lambda: False, lambda: results.append(function(*args, **kwargs)))
        return results[0]

    def unless(self, done: Callable[[], object], work: Callable[[], None]) -> None:
        """Does `work` in its turn, unless another thread's turn makes it `done` before that."""
        self._guard.check()  # A forked child would wait for threads that are not there.
        queue, thread = self._queue, threading.get_ident()
        if thread in queue:
            raise FerruleError("A signal handler cannot use the model it interrupted.")
        try:
            with self._changed:
                queue.append(thread)
                while queue[0] != thread and not done():
                    self._changed.wait()
            if not done():
                self._guard.call(work)
        finally:
            with self._changed:
                if thread in queue:
                    first = queue[0] == thread
                    queue.remove(thread)
                    if first and queue:
                        self._changed.notify_all()
