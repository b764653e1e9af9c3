"""The router's own routes, and which model each of the others is for."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from ferrule.errors import InputError
from ferrule.server import routes as of_one_model
from ferrule.server.attended import Attended
from ferrule.server.bodies import MAX_BODY, MAX_BODY_WITH_PICTURES, Body, read
from ferrule.server.gate import HEALTH
from ferrule.server.refusals import Refusal
from ferrule.server.router import relay
from ferrule.server.router.catalog import Entry, modalities
from ferrule.server.router.child import launch
from ferrule.server.router.pool import Pool

_DONE = {"success": True}


class Addressed(Body):
    model: str | None = None


BODIES = dict.fromkeys(("/models/load", "/models/unload"), Addressed)
"""The body of any other route may have `model` too."""


def routes(catalog: Mapping[str, Entry], *, most: int, autoload: bool) -> APIRouter:
    """`most` is how many models may be loaded at once, or 0 for any number."""
    own = _Endpoints(catalog, most, autoload)
    router = APIRouter(lifespan=own.running)
    for path in HEALTH:
        router.get(path)(own.health)
    for path in ("/models", "/v1/models"):
        router.get(path)(own.models)
    router.post("/models/load")(own.load)
    router.post("/models/unload")(own.unload)
    router.get("/props")(own.props)
    # Only what a child has is forwarded, so that a wrong path loads and evicts nothing.
    for route in of_one_model.router.routes:
        assert isinstance(route, APIRoute)
        router.add_api_route(route.path, own.forward, methods=route.methods)
    return router


class _Endpoints:
    def __init__(self, catalog: Mapping[str, Entry], most: int, autoload: bool) -> None:
        self._first = [name for name, entry in catalog.items() if entry.load_on_startup]
        if 0 < most < len(self._first):
            raise InputError(
                f"{len(self._first)} models have load-on-startup, but --models-max is {most}."
            )
        self._catalog = catalog
        self._most = most
        self._autoload = autoload
        self._started = int(time.time())
        self._pool = Pool(lambda name: launch(name, catalog[name]), most)
        self._http = relay.client()

    @contextlib.asynccontextmanager
    async def running(self, app: FastAPI) -> AsyncIterator[None]:
        loads = asyncio.gather(*map(self._load, self._first), return_exceptions=True)
        async with self._http:
            try:
                yield
            finally:
                await self._pool.unload(*self._catalog)
                await loads

    async def health(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def models(self) -> Response:
        kinds = await run_in_threadpool(lambda: [*map(modalities, self._catalog.values())])
        return JSONResponse(
            {"object": "list", "data": [*map(self._describe, self._catalog, kinds)]}
        )

    async def props(self, request: Request) -> Response:
        if "model" in request.query_params:
            return await self.forward(request)
        return JSONResponse(
            {"role": "router", "max_instances": self._most, "models_autoload": self._autoload}
        )

    async def load(self, request: Request) -> Response:
        name, _ = await self._addressed(request)

        async def answer() -> Response:
            await self._load(name)
            return JSONResponse(_DONE)

        return Attended.giving(answer)

    async def unload(self, request: Request) -> Response:
        name, _ = await self._addressed(request)
        await self._pool.unload(name)
        return JSONResponse(_DONE)

    async def forward(self, request: Request) -> Response:
        name, body = await self._addressed(request)
        autoload = request.query_params.get("autoload")
        if autoload not in (None, "true", "1", "false", "0"):
            raise Refusal(400, "autoload must be true or false.", "autoload")
        may_load = autoload in ("true", "1") if autoload else self._autoload

        async def attempt(scope: Scope, receive: Receive, send: Send) -> None:
            if not may_load and self._pool.status(name) not in ("loading", "loaded"):
                raise Refusal(400, f"{name} is not loaded. POST /models/load loads it.", "model")
            async with self._pool.use(name) as child:
                await relay.relay(self._http, child, body, scope, receive, send)

        async def job(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await attempt(scope, receive, send)
            except relay.Unreached:
                await attempt(scope, receive, send)

        return Attended(job)

    async def _load(self, name: str) -> None:
        async with self._pool.use(name):
            pass

    async def _addressed(self, request: Request) -> tuple[str, bytes]:
        """The model that a request names, and its body as it came."""
        name, parts = request.query_params.get("model"), list[bytes]()

        async def recording() -> Message:
            message = await request.receive()
            parts.append(message.get("body", b""))
            return message

        headers, listed = request.headers, request.scope["path"] == "/lora-adapters"
        if int(headers.get("content-length", 0)) or "transfer-encoding" in headers:
            recorded = Request(request.scope, recording)
            if listed:
                await read(recorded, of_one_model.AdapterScales)
            else:
                # A model that cannot see holds its own requests to the lower limit.
                pictured = (
                    of_one_model.BODIES.get(request.scope["path"]) in of_one_model.CONVERSATIONS
                )
                limit = MAX_BODY_WITH_PICTURES if pictured else MAX_BODY
                name = (await read(recorded, Addressed, limit)).model or name
        if not name:
            where = "as ?model=" if request.method == "GET" or listed else "in the body's model"
            raise Refusal(400, f"Name a model {where}. GET /models lists them.", "model")
        if name not in self._catalog:
            raise Refusal(404, f"There is no model {name!r:.200}. GET /models lists them.", "model")
        return name, b"".join(parts)

    def _describe(self, name: str, architecture: object) -> dict[str, Any]:
        failure = self._pool.failures.get(name)
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "ferrule",
            "architecture": architecture,
            "status": {"value": self._pool.status(name)}
            | ({"failed": True, "error": failure} if failure else {}),
        }
