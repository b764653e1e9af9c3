"""Passes one request to a child, and its answer back as it comes."""

from __future__ import annotations

import asyncio
import contextlib

import httpx2
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ferrule.server.events import failure
from ferrule.server.refusals import Refusal
from ferrule.server.router.child import Child

_PASSED_BACK = "content-type", "cache-control", "x-accel-buffering", "retry-after"
_DYING_SECONDS = 2
"""How long after its connections a process may take to be gone."""


class Unreached(Refusal):
    """The child never got the request, so another may be given it."""


def client() -> httpx2.AsyncClient:
    """A connection for each request: one that was kept could be closed just as it is reused."""
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx2.AsyncClient(limits=limits, timeout=None, trust_env=False)


async def relay(
    http: httpx2.AsyncClient, child: Child, body: bytes, scope: Scope, receive: Receive, send: Send
) -> None:
    target = scope["raw_path"] + b"?" + scope["query_string"]
    try:
        url = httpx2.URL(child.url).copy_with(raw_path=target)
    except httpx2.InvalidURL as error:
        raise Refusal(400, f"The URL cannot be passed on: {error!s:.200}") from None
    try:
        async with http.stream(scope["method"], url, content=body, headers=child.headers) as answer:
            headers = {key: answer.headers[key] for key in _PASSED_BACK if key in answer.headers}
            kind, sized = headers.get("content-type", ""), "content-length" in answer.headers
            if kind.startswith(("text/event-stream", "audio/")) and not sized:
                raw = [(key.encode(), value.encode()) for key, value in headers.items()]
                await send({"type": "http.response.start", "status": 200, "headers": raw})
                if kind.startswith("audio/"):
                    return await _sound(answer, send)
                last = await _stream(answer, child, scope["path"], send)
                return await send({"type": "http.response.body", "body": last})
            whole = Response(await answer.aread(), answer.status_code, headers)
    except httpx2.ConnectError:
        raise Unreached(503, await _loss(child)) from None
    except httpx2.TransportError:
        raise Refusal(503, await _loss(child)) from None
    await whole(scope, receive, send)


async def _stream(answer: httpx2.Response, child: Child, path: str, send: Send) -> bytes:
    """Sends only whole events, so that an error can follow any. Gives what is to end the stream."""
    rest = b""
    try:
        async for data in answer.aiter_raw():
            events, end, rest = (rest + data).rpartition(b"\n\n")
            await send({"type": "http.response.body", "body": events + end, "more_body": True})
    except httpx2.TransportError:
        return failure(Refusal(503, await _loss(child)), path).encode()
    return rest


async def _sound(answer: httpx2.Response, send: Send) -> None:
    """It has no place for an error, so if the child's is cut short, so is this one."""
    with contextlib.suppress(httpx2.TransportError):
        async for data in answer.aiter_raw():
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})


async def _loss(child: Child) -> str:
    try:
        return f"{child.name} stopped. {await asyncio.wait_for(child.ended(), _DYING_SECONDS)}"
    except TimeoutError:
        return f"The connection to {child.name} was lost."
