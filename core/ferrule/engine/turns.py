"""Shares an engine among threads. It has no thread of its own: whoever waits for something takes
the steps, for everyone."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

from ferrule.errors import FerruleError
from ferrule.scheduler import Guard

P = ParamSpec("P")
T = TypeVar("T")


class _Waiter:
    def __init__(self, done: Callable[[], object]) -> None:
        self.done = done
        self.thread = threading.get_ident()
        self.bell: SimpleQueue[None] = SimpleQueue()


class Turns:
    """First come, first served, which a lock does not promise. The queue changes only by single
    list operations, so there is no lock for Ctrl-C to leave held."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._queue: list[_Waiter] = []
        self._threads: set[int] = set()

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        results: list[T] = []
        self.unless(lambda: False, lambda: results.append(function(*args, **kwargs)))
        return results[0]

    def unless(self, done: Callable[[], object], work: Callable[[], None]) -> None:
        """Does `work` in its turn, unless another thread's turn makes it `done` before that."""
        self._guard.check()  # A forked child would wait for threads that are not there.
        queue, waiter, first = self._queue, _Waiter(done), False
        if waiter.thread in self._threads:
            raise FerruleError("A signal handler cannot use the model it interrupted.")
        try:
            self._threads.add(waiter.thread)
            queue.append(waiter)
            while not (first := queue[0] is waiter) and not done():
                waiter.bell.get()
            if first and not done():
                self._guard.call(work)
        finally:
            try:
                self._leave(waiter, first)
            except BaseException:  # Ctrl-C here would leave all the others waiting.
                self._leave(waiter, first)
                raise

    def _leave(self, waiter: _Waiter, had_turn: bool) -> None:
        if waiter in self._queue:
            self._queue.remove(waiter)
        self._threads.discard(waiter.thread)
        for at, other in enumerate(self._queue[: None if had_turn else 1]):
            if not at or other.done():
                other.bell.put(None)
