"""Puts the server together, and runs it until it is told to stop."""

from __future__ import annotations

import contextlib
import signal
import socket
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ferrule.errors import FerruleError
from ferrule.server.gate import Gate
from ferrule.server.pump import Pump
from ferrule.server.refusals import Refusal
from ferrule.server.routes import router
from ferrule.server.service import Service

DRAIN_SECONDS = 30


def serve(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(
        _application(service),
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    # Once it has drained, uvicorn sends the signal again, to the handler that was there before.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    uvicorn.Server(config).run([listener])


def _application(service: Service) -> FastAPI:
    @contextlib.asynccontextmanager
    async def pumping(app: FastAPI) -> AsyncIterator[None]:
        service.pump = Pump(service.engine)
        with contextlib.closing(service.pump):
            yield

    app = FastAPI(lifespan=pumping, openapi_url=None)
    app.state.service = service
    app.include_router(router)
    app.add_middleware(Gate, service=service)
    for kind in (Refusal, FerruleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"There is no route {request.method} {path:.200}.")
    elif isinstance(error, ClientDisconnect):
        error = Refusal(400, "The body was cut short.")
    return Refusal.of(error).response(path)
