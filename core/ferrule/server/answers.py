"""Runs one request to generate, and sends its answer whole or as server-sent events."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Protocol

from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from ferrule.engine.intake import Prompt
from ferrule.engine.request import Request
from ferrule.engine.results import Piece, Result
from ferrule.server import log
from ferrule.server.attended import Attended
from ferrule.server.bodies import Sampling
from ferrule.server.events import Event, encoded, failure
from ferrule.server.refusals import Refusal
from ferrule.server.service import Chat, Service

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_GLANCE_SECONDS = 1.0
"""How often a stream that cannot open yet looks whether its request has begun."""


class Dialect(Protocol):
    """How one API words one answer."""

    def whole(self, result: Result) -> dict[str, Any]: ...

    def opening(self, prompt_tokens: int, cached_tokens: int | None) -> Iterable[Event] | None:
        """None if it waits for the cached tokens, which are known once the request has begun."""

    def events(self, piece: Piece) -> Iterable[Event]:
        """With the last piece, those that close the stream too."""


class Ordering:
    """A piece does not say in what order its parts were written. This parts it, so that a call's
    fragments are never sent on both sides of anything else."""

    def __init__(self) -> None:
        self._open: str | None = None
        """The id of the call that was sent last, if nothing has been sent since."""

    def pieces(self, piece: Piece) -> list[Piece]:
        if not (piece.tool_calls or self._open):
            return [piece]
        going = [call for call in piece.tool_calls if call.id == self._open]
        new, text = piece.tool_calls[len(going) :], piece.text
        if piece.result:  # A call that is cut short comes again as text. Only one is sent.
            whole = {call.id for call in piece.result.tool_calls}
            new = [call for call in new if call.id in whole]
            text = "" if self._open and self._open not in whole else text
        if new or text or piece.reasoning:
            self._open = new[-1].id if new else None
            rest = replace(piece, text=text, tool_calls=new)
            return [Piece("", tool_calls=going), rest] if going else [rest]
        return [replace(piece, text="", tool_calls=going)]


class Answer(Attended):
    """Whatever is wrong with the request is raised before any byte is sent."""

    def __init__(
        self, service: Service, body: Sampling, prompt: Prompt | Chat, dialect: Dialect
    ) -> None:
        super().__init__(self._run)
        self._service = service
        self._body = body
        self._prompt = prompt
        self._dialect = dialect

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not isinstance(self._prompt, Chat):
            return await self._answer(self._prompt, scope, receive, send)
        async with self._service.opened(self._prompt) as chat:
            await self._answer(chat, scope, receive, send)

    async def _answer(
        self, prompt: Prompt | Chat, scope: Scope, receive: Receive, send: Send
    ) -> None:
        service, path = self._service, scope["path"]
        request = await run_in_threadpool(service.request, prompt, self._body.options())
        request.streams, prompt_tokens = bool(self._body.stream), len(request.ids)
        request.recalls = self._body.cache_prompt is not False
        service.slots.assign(request, self._body.id_slot)
        service.pump.start(request)
        try:
            if request.streams:
                await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
                await self._stream(request, prompt_tokens, path, send)
                return await send({"type": "http.response.body"})
            piece = await self._piece(request, None)
            assert piece and piece.result
            await JSONResponse(self._dialect.whole(piece.result))(scope, receive, send)
        finally:
            service.pump.end(request)
            cached, generated = request.cached_tokens or 0, len(request.ids) - prompt_tokens
            log.count(prompt=prompt_tokens, cached=cached, generated=generated)

    async def _piece(self, request: Request, seconds: float | None) -> Piece | None:
        try:
            piece = await self._service.pump.piece(request, seconds)
        except Exception as error:
            raise Refusal.of(error, running=True) from error
        if piece and piece.result:
            self._service.metrics.count(piece.result)
        return piece

    async def _stream(self, request: Request, prompt_tokens: int, path: str, send: Send) -> None:
        given = self._body.sse_ping_interval
        interval = self._service.settings.sse_ping_interval if given is None else given
        spoke, piece, unsent = time.monotonic(), None, list[Event]()

        async def say(text: str) -> None:
            nonlocal spoke
            unsent.clear()
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                spoke = time.monotonic()

        dialect, ordering = self._dialect, Ordering()
        opening = dialect.opening(prompt_tokens, None)
        await say(encoded(opening or (), path))
        try:
            while not (piece and piece.result):
                patience = spoke + interval - time.monotonic() if interval > 0 else None
                glances = opening is None and (patience is None or patience > _GLANCE_SECONDS)
                piece = await self._piece(request, _GLANCE_SECONDS if glances else patience)
                if opening is None:
                    cached = request.cached_tokens
                    opening = dialect.opening(prompt_tokens, (cached or 0) if piece else cached)
                    unsent += opening or ()
                for part in ordering.pieces(piece) if piece else ():
                    unsent += dialect.events(part)
                if not (piece and request.cuts):  # All that is there goes in one write.
                    await say(encoded(unsent, path) if piece or glances or unsent else ":\n\n")
        except Refusal as refusal:
            await say(encoded(unsent, path) + failure(refusal, path))
