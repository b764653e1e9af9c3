"""Puts the server together from its parts, and runs it until it is told to stop."""

from __future__ import annotations

import contextlib
import gc
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from ferrule.errors import FerruleError
from ferrule.server.gate import Access, Gate
from ferrule.server.refusals import Refusal

DRAIN_SECONDS = 30


def serve(
    parts: Iterable[APIRouter],
    access: Access,
    listener: socket.socket,
    announce: Callable[[], None],
) -> None:
    server = _server(parts, access, DRAIN_SECONDS)
    # For one that comes before uvicorn's own handler, or that it sends again once it has drained.
    signal.signal(signal.SIGTERM, lambda number, frame: setattr(server, "should_exit", True))
    gc.freeze()  # Or each full collection stalls every route, to go through all that is imported.
    announce()
    server.run([listener])


@contextlib.contextmanager
def loading(access: Access, listener: socket.socket) -> Iterator[None]:
    """Answers 503 meanwhile, from another thread, so that signals still end the load."""
    part = APIRouter()

    @part.api_route("/{path:path}", methods=["GET", "POST"])
    async def unavailable() -> Response:
        raise Refusal(503, "The model is loading.")

    server = _server([part], access, 1)
    with listener.dup() as own:
        thread = threading.Thread(target=server.run, args=([own],), daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()


def _server(parts: Iterable[APIRouter], access: Access, drain_seconds: int) -> uvicorn.Server:
    app = FastAPI(openapi_url=None)
    for part in parts:
        app.include_router(part)
    app.add_middleware(Gate, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (Refusal, FerruleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, timeout_graceful_shutdown=drain_seconds
    )
    return uvicorn.Server(config)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"There is no route {request.method} {path:.200}.")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "The body was cut short.")
    return Refusal.of(error).response(path)
