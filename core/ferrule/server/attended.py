"""Work that ends when its client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import anyio
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send


class Attended(Response):
    """Runs a job for as long as its client stays. The request's body must have been read."""

    def __init__(self, job: ASGIApp) -> None:
        super().__init__()
        self._job = job

    @classmethod
    def giving(cls, answer: Callable[[], Awaitable[Response]]) -> Attended:
        async def job(scope: Scope, receive: Receive, send: Send) -> None:
            await (await answer())(scope, receive, send)

        return cls(job)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            attention.cancel()

        watcher = asyncio.create_task(watch())
        try:
            # Unlike a task's, this cancellation is repeated until it takes. httpx2 can lose one.
            with anyio.CancelScope() as attention:
                await self._job(scope, receive, send)
        finally:
            watcher.cancel()
