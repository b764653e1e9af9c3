"""Continuous batching: which requests run, and which must wait."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence

from ferrule.engine.graphs import MAX_ACTIVE
from ferrule.engine.request import Request
from ferrule.engine.seat import Seats
from ferrule.engine.stepper import Stepper
from ferrule.errors import BackendError, FerruleError, OutOfMemoryError


class Batcher:
    """Only `submit` may be called without the guard."""

    def __init__(self, stepper: Stepper, seats: Seats, chunk: int) -> None:
        self._stepper = stepper
        self._seats = seats
        self._arrivals: deque[Sequence[Request]] = deque()
        self._waiting: dict[object, deque[Request]] = {}
        """By caller."""
        self.active: list[Request] = []
        self._limit = min(MAX_ACTIVE, chunk)
        """So that a step has room for all that reply."""
        self._most: float = self._limit
        self._steps = 0
        self._retried = False

    def submit(self, requests: Sequence[Request]) -> None:
        self._arrivals.append(requests)

    def step(self) -> None:
        self.sweep()
        if self._waiting:
            self._admit()
        batch = [request for request in self.active if not (request.paused or request.over)]
        if len(batch) > 1:
            self._order(batch)
        try:
            self._stepper.step(batch)
            if self._retried:  # Reading the same tokens again is no progress.
                self._retried = not any(request.decoding for request in batch)
        except OutOfMemoryError as error:
            self._unseat_broken()
            self._make_room(batch, error)
        except BackendError as error:
            for request in [r for r in batch if r.seat and r.seat.busy] or batch:
                request.error = error
        except BaseException:  # Such as Ctrl-C, which is meant for this thread's requests alone.
            for request in batch:
                if request.torn:
                    request.error = FerruleError("Another call was interrupted in this one's step.")
            self._unseat_broken()
            raise
        self.sweep()

    def sweep(self) -> None:
        """Frees what has ended, and queues what has arrived."""
        for request in [request for request in self.active if request.over]:
            self._unseat(request)
            request.deliver()
            self.active.remove(request)
            # Slowly, since each time that memory runs out again costs work.
            more = 1 / self._most if self.active else self._limit
            self._most = min(self._most + more, self._limit)
        while self._arrivals:
            for request in self._arrivals[0]:
                self._waiting.setdefault(request.caller, deque()).append(request)
            self._arrivals.popleft()

    def _order(self, batch: list[Request]) -> None:
        """Those that decode go first. Then, by turns, the oldest prompt and the shortest: neither
        a long prompt nor a stream of short ones can hold up the other kind."""
        self._steps += 1
        if self._steps % 2:
            batch.sort(key=lambda request: not request.decoding)
        else:
            batch.sort(key=lambda request: (not request.decoding, request.pending))

    def _admit(self) -> None:
        """The caller with the fewest running is next, so a large batch holds up no one. A stream
        that is not being read gives way."""
        for caller, queue in list(self._waiting.items()):
            while queue and (queue[0].over or queue[0] in self.active):
                queue.popleft()
            if not queue:
                del self._waiting[caller]
        running = Counter(request.caller for request in self.active)
        while callers := [c for c, queue in self._waiting.items() if queue and not queue[0].paused]:
            caller = min(callers, key=running.__getitem__)
            if len(self.active) + 1 > self._most:
                idle = [request for request in self.active if request.paused]
                spare = [r for r in self.active if running[r.caller] > running[caller] + 1]
                if not (yielding := idle or spare):
                    break
                running[yielding[-1].caller] -= 1
                self._preempt(yielding[-1])
            self.active.append(self._waiting[caller][0])
            running[self._waiting[caller].popleft().caller] += 1

    def _make_room(self, batch: Sequence[Request], error: OutOfMemoryError) -> None:
        """First goes what is kept for later or only saves time, and then the newest requests. A
        lone one starts again once, with the pools at their shortest."""
        self.sweep()  # One that has just ended must not be put back to wait.
        retried, self._retried = self._retried, True
        lavish = [request for request in batch if not request.frugal]
        for request in lavish:
            request.frugal = True
        if (self._seats.give_back() and not retried) or lavish or not self.active:
            return
        if len(self.active) > 1:
            by_need = sorted(self.active, key=lambda request: request.paused)
            for request in reversed(by_need[-max(1, len(by_need) // 4) :]):
                self._preempt(request)
            self._most = len(self.active)
            return
        (request,) = self.active
        self._unseat(request)
        self._seats.give_back()
        if request.restarted:
            request.error = error
        request.restarted = True

    def _preempt(self, request: Request) -> None:
        """It reads its tokens again later, but for those that the prefix cache still has."""
        self._unseat(request)
        self._waiting.setdefault(request.caller, deque()).appendleft(request)
        self.active.remove(request)

    def _unseat_broken(self) -> None:
        for request in self.active:
            if request.seat and request.seat.broken:
                self._unseat(request)

    def _unseat(self, request: Request) -> None:
        if seat := request.seat:
            request.seat = None
            self._seats.leave(seat)
