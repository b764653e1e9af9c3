"""Joins the event loop to the engine: one thread takes the steps for every request."""

from __future__ import annotations

import asyncio
import logging
import threading
import time

from ferrule.engine.loop import Engine
from ferrule.engine.request import Request
from ferrule.engine.results import Piece

_GATHER_SECONDS = 0.05
"""Waking the event loop and a client takes a core from the model, so a fast one's tokens go out
together. A stream's first and last are not held back."""

_log = logging.getLogger("ferrule.server")


class Pump:
    """All its methods are called on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._news: dict[Request, asyncio.Event] = {}
        self._work = threading.Event()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="ferrule-pump", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._news)

    def start(self, request: Request) -> None:
        self._news[request] = asyncio.Event()
        self._engine.submit([request])
        self._work.set()

    async def piece(self, request: Request, seconds: float | None) -> Piece | None:
        """The next, or None if there is none by then."""
        news = self._news[request]
        try:
            async with asyncio.timeout(seconds):
                while not request.ready:
                    await news.wait()
                    news.clear()
        except TimeoutError:
            return None
        if request.error and not request.cuts:
            raise request.error
        piece = request.piece()
        self._work.set()  # It may have been paused for its reader.
        return piece

    def end(self, request: Request) -> None:
        request.cancelled = True
        del self._news[request]
        self._work.set()

    def close(self) -> None:
        self._stopping = True
        self._work.set()
        self._thread.join()

    def _run(self) -> None:
        engine, known, due = self._engine, set[Request](), 0.0
        while not self._stopping:
            self._work.clear()
            requests = self._news.copy()
            runnable = [r for r in requests if not (r.done or r.error or r.cancelled or r.paused)]
            try:
                engine.turns.call(engine.batcher.step if runnable else engine.batcher.sweep)
            except Exception as error:
                _log.exception("A step failed.")
                for request in runnable:
                    request.error = error
            # One that arrived meanwhile may have been in the step too.
            ready = {request: news for request, news in self._news.copy().items() if request.ready}
            urgent = not runnable or any(r.over or r.paused or r not in known for r in ready)
            if ready and (urgent or time.monotonic() >= due):
                self._loop.call_soon_threadsafe(_tell, [*ready.values()])
                known, due = {*ready}, time.monotonic() + _GATHER_SECONDS
            if not runnable and not self._stopping:
                self._work.wait()


def _tell(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
