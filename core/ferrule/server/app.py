"""Puts the server together from its parts, and runs it until it is told to stop."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.errors import FerruleError
from ferrule.server import log
from ferrule.server.events import failure
from ferrule.server.gate import Access, Gate
from ferrule.server.refusals import Refusal

DRAIN_SECONDS = 30

_log = logging.getLogger("ferrule.server")


def serve(
    parts: Iterable[APIRouter],
    access: Access,
    listener: socket.socket,
    announce: Callable[[], None],
    logs_requests: bool,
) -> None:
    app = _app(parts, access)
    server = _Draining(_config(log.Logged(app) if logs_requests else app, DRAIN_SECONDS))
    signals = set[int]()

    def stop(number: int, frame: object) -> None:
        """For one that comes before uvicorn's own handler, or that it sends again at its end."""
        signals.add(number)
        server.should_exit = True

    signal.signal(signal.SIGTERM, stop)
    interrupt = signal.signal(signal.SIGINT, stop)
    gc.freeze()  # Or each full collection stalls every route, to go through all that is imported.
    announce()
    with log.writing(logs_requests):
        server.run([listener])
    signal.signal(signal.SIGINT, interrupt)
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


class _Draining(uvicorn.Server):
    """At a second Ctrl-C, uvicorn's own would leave its requests and lifespan to be torn down."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if requests := self.server_state.tasks:
            _log.warning(
                "Waiting up to %g seconds for open requests (%d). Ctrl-C ends them now.",
                *(DRAIN_SECONDS, len(requests)),
            )
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (draining.done() or self.force_exit):
            await asyncio.wait([draining], timeout=0.1)
        if not self.force_exit:
            return await draining
        for task in (ending := [draining, *requests]):
            task.cancel()
        await asyncio.wait(ending, timeout=1)
        await self.lifespan.shutdown()


class _Stoppable:
    """Answers a request that is cancelled, as all are when the time to drain is up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = streaming = False

        async def noting(message: Message) -> None:
            nonlocal started, streaming
            if not started:
                kind = dict(message["headers"]).get(b"content-type", b"")
                started, streaming = True, kind.startswith(b"text/event-stream")
            elif not message.get("more_body"):
                streaming = False
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            refusal, path = Refusal(503, "The server has stopped."), scope["path"]
            log.failed(refusal.message)
            with contextlib.suppress(asyncio.CancelledError):  # Its client may not be reading.
                if not started:
                    await refusal.response(path)(scope, receive, send)
                elif streaming:
                    last = failure(refusal, path).encode()
                    await send({"type": "http.response.body", "body": last})


@contextlib.contextmanager
def loading(access: Access, listener: socket.socket) -> Iterator[None]:
    """Answers 503 meanwhile, from another thread, so that signals still end the load."""
    part = APIRouter()

    @part.api_route("/{path:path}", methods=["GET", "POST"])
    async def unavailable() -> Response:
        raise Refusal(503, "The model is loading.")

    server = uvicorn.Server(_config(_app([part], access), 1))
    with listener.dup() as own:
        thread = threading.Thread(target=server.run, args=([own],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _app(parts: Iterable[APIRouter], access: Access) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    for part in parts:
        app.include_router(part)
    app.add_middleware(_Stoppable)
    app.add_middleware(Gate, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (Refusal, FerruleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _config(app: ASGIApp, drain_seconds: int) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=drain_seconds,
    )


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"There is no route {request.method} {path:.200}.")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "The body was cut short.")
    return Refusal.of(error).response(path)
