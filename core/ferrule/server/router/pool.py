"""Decides which models are loaded, and which request goes next.

Requests wait in one queue. Whatever changes, `_schedule` goes through all of it again, so no event
can leave a request waiting for something that has already happened.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

from ferrule.server.refusals import Refusal

PATIENCE = 30
"""Seconds for which a request that needs room lets later ones keep the loaded models busy."""

Status = Literal["unloaded", "loading", "loaded", "unloading"]


class Mortal(Protocol):
    async def ended(self) -> str:
        """Waits until it has died, and says how."""


C = TypeVar("C", bound=Mortal)


@dataclass(eq=False)
class _Run(Generic[C]):
    """One life of one model. It takes up a place from its launch until its process is gone."""

    task: asyncio.Task[None]
    status: Status = "loading"
    child: C | None = None
    users: int = 0
    used: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Waiter(Generic[C]):
    name: str
    outcome: _Run[C] | Refusal | None = None
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    since: float = field(default_factory=time.monotonic)


class Pool(Generic[C]):
    """`launch` gives a context whose entry loads a model, and whose exit ends its process."""

    def __init__(
        self,
        launch: Callable[[str], contextlib.AbstractAsyncContextManager[C]],
        most: int,
        patience: float = PATIENCE,
    ) -> None:
        self.failures: dict[str, str] = {}
        """Why a model's latest run failed, if it did."""
        self._launch = launch
        self._most = most or math.inf
        self._patience = patience
        self._runs: dict[str, _Run[C]] = {}
        self._queue: list[_Waiter[C]] = []

    def status(self, name: str) -> Status:
        return self._runs[name].status if name in self._runs else "unloaded"

    @contextlib.asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[C]:
        """Waits until the model is loaded, and keeps it from being evicted."""
        waiter = _Waiter[C](name)
        self._queue.append(waiter)
        try:
            self._schedule()
            await waiter.answered.wait()
            if isinstance(waiter.outcome, Refusal):
                raise waiter.outcome
            assert waiter.outcome and waiter.outcome.child
            yield waiter.outcome.child
        finally:
            if waiter.outcome is None:
                self._queue.remove(waiter)
            elif isinstance(waiter.outcome, _Run):
                waiter.outcome.users -= 1
                waiter.outcome.used = time.monotonic()
            self._schedule()

    async def unload(self, *names: str) -> None:
        """Busy or not. It returns once their processes are gone."""
        runs = [self._runs[name] for name in names if name in self._runs]
        for name in names:
            self._refuse(name, 503, f"{name} was unloaded while the request waited for it.")
        for run in runs:
            self._stop(run)
        self._schedule()
        if runs:
            await asyncio.wait([run.task for run in runs])

    def _schedule(self) -> None:
        leaving = sum(run.status == "unloading" for run in self._runs.values())
        placed: set[str] = set()
        draining: list[_Run[C]] = []
        for waiter in self._queue.copy():
            name, run = waiter.name, self._runs.get(waiter.name)
            if run and run.status == "loaded" and run not in draining:
                self._answer(waiter, run)
            elif name not in placed and (not run or run.status == "unloading"):
                placed.add(name)
                if not run and len(self._runs) < self._most:
                    self._start(name)
                elif leaving:
                    leaving -= 1
                else:
                    self._make_room(waiter, draining)

    def _make_room(self, waiter: _Waiter[C], draining: list[_Run[C]]) -> None:
        awaited = {other.name for other in self._queue}
        runs = {name: run for name, run in self._runs.items() if run.status != "unloading"}
        idle = [run for name, run in runs.items() if not run.users and name not in awaited]
        loaded = [run for run in runs.values() if run.status == "loaded" and run not in draining]
        if idle:
            self._stop(min(idle, key=lambda run: run.used))
        elif loaded and time.monotonic() - waiter.since >= self._patience:
            # The oldest, since that choice holds until it is idle. Later requests wait their turn.
            draining.append(loaded[0])
            if not loaded[0].users:
                self._stop(loaded[0])

    def _start(self, name: str) -> None:
        self.failures.pop(name, None)
        self._runs[name] = _Run(task := asyncio.create_task(self._live(name)))
        # A task that is cancelled before its first step would not run a `finally`.
        task.add_done_callback(lambda task: self._forget(name))

    def _stop(self, run: _Run[C]) -> None:
        if run.status != "unloading":
            run.status = "unloading"
            run.task.cancel()

    async def _live(self, name: str) -> None:
        run = self._runs[name]
        async with self._launch(name) as child:
            run.status, run.child = "loaded", child
            for waiter in self._waiting_for(name):
                self._answer(waiter, run)
            self._schedule()
            self.failures[name] = await child.ended()
            run.status = "unloading"

    def _forget(self, name: str) -> None:
        run = self._runs.pop(name)
        if not run.task.cancelled() and (error := run.task.exception()) and run.status == "loading":
            self.failures[name] = str(error)
            self._refuse(name, 500, f"{name} failed to load: {error}")
        self._schedule()

    def _waiting_for(self, name: str) -> list[_Waiter[C]]:
        return [waiter for waiter in self._queue if waiter.name == name]

    def _refuse(self, name: str, status: int, message: str) -> None:
        for waiter in self._waiting_for(name):
            self._answer(waiter, Refusal(status, message))

    def _answer(self, waiter: _Waiter[C], outcome: _Run[C] | Refusal) -> None:
        if isinstance(outcome, _Run):
            outcome.users += 1
        waiter.outcome = outcome
        waiter.answered.set()
        self._queue.remove(waiter)
