"""The routes of a model that speaks: OpenAI's /v1/audio/speech, and what describes the model."""

from __future__ import annotations

import base64
import contextlib
import math
import os
import struct
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client import generate_latest as exposition
from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from ferrule.engine.speech.model import SpeechModel
from ferrule.errors import FerruleError, InputError
from ferrule.media import sound
from ferrule.media.sound import Sound
from ferrule.models.pocket_codec import SAMPLE_RATE
from ferrule.server import events, log
from ferrule.server import routes as of_text
from ferrule.server.attended import Attended
from ferrule.server.bodies import Body, read
from ferrule.server.gate import HEALTH
from ferrule.server.metrics import SpeechMetrics
from ferrule.server.refusals import Refusal

MAX_INPUT = 4096
DEFAULT_VOICE = "default"
_AT_ONCE = 8
"""Each has a cache of its own, and slows the others. The rest wait."""
_MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_UNKNOWN = 2**32 - 1
_OPEN_WAV = struct.pack(
    "<4sI8sIHHIIHH4sI",
    *(b"RIFF", _UNKNOWN, b"WAVEfmt ", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16),
    *(b"data", _UNKNOWN),
)
"""The header of a stream, whose length is not known."""


class VoiceId(Body):
    id: str


class SpeechBody(Body):
    input: Annotated[str, Field(max_length=MAX_INPUT)]
    voice: str | VoiceId | None = None
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    speed: float = 1.0
    temperature: float | None = None
    seed: int | None = None


BODIES = {"/v1/audio/speech": SpeechBody}


def routes(model: SpeechModel, alias: str, recordings: Sequence[Path]) -> APIRouter:
    """`recordings` are the voices that the owner adds. Each takes its file's name."""
    own, router = _Endpoints(model, alias, recordings), APIRouter()
    for path in HEALTH:
        router.get(path)(own.health)
    for path in ("/models", "/v1/models"):
        router.get(path)(own.models)
    router.get("/props")(own.props)
    router.get("/metrics")(own.metrics)
    router.post("/v1/audio/speech")(own.speech)
    for route in of_text.router.routes:
        assert isinstance(route, APIRoute)
        router.add_api_route(route.path, own.refuse, methods=route.methods)
    return router


class _Endpoints:
    def __init__(self, model: SpeechModel, alias: str, recordings: Sequence[Path]) -> None:
        self._model = model
        self._alias = alias
        self._started = int(time.time())
        self._seats = anyio.Semaphore(_AT_ONCE)
        self._voices: dict[str, str | Sound | None] = {}
        for file in recordings:
            if (name := os.fsencode(file.stem).decode(errors="replace")) in self._voices:
                raise InputError(f"Two files of --voice are named {name}. Rename one.")
            self._voices[name] = model._voice(file)
        for name in model.voices:
            self._voices.setdefault(name, name)
        self._metrics = SpeechMetrics()

    async def health(self) -> Response:
        self._model._check()
        return JSONResponse({"status": "ok"})

    async def models(self) -> Response:
        entry = {
            "id": self._alias,
            "object": "model",
            "created": self._started,
            "owned_by": "ferrule",
            "architecture": {"input_modalities": ["text"], "output_modalities": ["audio"]},
            "meta": {"voices": list(self._voices), "sample_rate": SAMPLE_RATE},
        }
        return JSONResponse({"object": "list", "data": [entry]})

    async def props(self) -> Response:
        modalities = {"vision": False, "audio": False}
        return JSONResponse({"model_alias": self._alias, "modalities": modalities})

    async def metrics(self) -> Response:
        return Response(exposition(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def refuse(self) -> Response:
        raise Refusal(400, f"{self._alias} is a speech model. Use POST /v1/audio/speech.", "model")

    async def speech(self, request: Request) -> Response:
        body = await read(request, SpeechBody)
        if body.speed != 1:
            raise Refusal(400, "speed: This model has one speed, 1.", "speed")
        options = body.model_dump(include={"temperature", "seed"}, exclude_none=True)
        voice, kind = self._voice(body.voice), body.response_format
        pieces = await run_in_threadpool(self._model._speak, body.input, voice, True, options)
        assert isinstance(pieces, Generator)
        # The other formats go back to their start once they know their length.
        live = kind == "pcm" or (kind == "wav" and body.stream_format is not None)

        async def job(scope: Scope, receive: Receive, send: Send) -> None:
            async with _ahead(self._data(pieces, kind, live)) as data:
                first = await anext(data)  # Until it is there, a failure can have a status.
                if body.stream_format == "sse":
                    await self._send_events(first, data, body.input, scope["path"], send)
                elif live:
                    await _start(send, _MEDIA_TYPES[kind])
                    await _write(send, first)
                    async for part in data:
                        await _write(send, part)
                    await _write(send, b"", last=True)
                else:
                    await Response(first, media_type=_MEDIA_TYPES[kind])(scope, receive, send)

        return Attended(job)

    def _voice(self, given: str | VoiceId | None) -> str | Sound | None:
        """A client's word is only ever looked up here."""
        name = given.id if isinstance(given, VoiceId) else given
        if name in self._voices:
            return self._voices[name]
        if name not in (None, DEFAULT_VOICE):
            known = ", ".join(dict.fromkeys([*self._voices, DEFAULT_VOICE]))
            raise Refusal(400, f"There is no voice {name!r:.80}. The voices are: {known}.", "voice")
        return next(iter(self._voices.values()), None)

    async def _data(
        self, pieces: Generator[Sound, None, None], kind: str, live: bool
    ) -> AsyncGenerator[bytes, None]:
        """The file: a frame at a time if `live`, and else in one part."""
        held = [_OPEN_WAV] if live and kind == "wav" else []
        seconds = 0.0
        async with self._seats:
            with self._metrics.running.track_inprogress(), contextlib.closing(pieces):
                try:
                    while piece := await anyio.to_thread.run_sync(next, pieces, None):
                        self._metrics.spoken.inc(piece.seconds)
                        log.count(sound=(seconds := seconds + piece.seconds))
                        held.append(sound.pcm(piece))
                        if live:
                            yield b"".join(held)
                            held.clear()
                except FerruleError as error:
                    raise Refusal.of(error, running=True) from None
        if not live:
            yield await run_in_threadpool(sound.encoded, b"".join(held), kind, SAMPLE_RATE)

    async def _send_events(
        self, first: bytes, rest: AsyncGenerator[bytes, None], text: str, path: str, send: Send
    ) -> None:
        def delta(data: bytes) -> bytes:
            event = {"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()}
            return events.encoded([event], path).encode()

        await _start(send, "text/event-stream")
        await _write(send, delta(first))
        try:
            async for part in rest:
                await _write(send, delta(part))
        except Refusal as refusal:
            return await _write(send, events.failure(refusal, path).encode(), last=True)
        tokens = len(self._model.tokenize(text, parse_special=False))
        usage = {"input_tokens": tokens, "output_tokens": 0, "total_tokens": tokens}
        done = events.encoded([{"type": "speech.audio.done", "usage": usage}], path)
        await _write(send, done.encode(), last=True)


@contextlib.asynccontextmanager
async def _ahead(parts: AsyncGenerator[bytes, None]) -> AsyncIterator[AsyncGenerator[bytes, None]]:
    """The same parts, made without waiting for their reader. So a paused player keeps no seat."""
    sink, source = anyio.create_memory_object_stream[bytes | Refusal](math.inf)

    async def make() -> None:
        async with sink, contextlib.aclosing(parts):
            try:
                async for part in parts:
                    sink.send_nowait(part)
            except Refusal as refusal:
                sink.send_nowait(refusal)

    async def taken() -> AsyncGenerator[bytes, None]:
        async for part in source:
            if isinstance(part, Refusal):
                raise part
            yield part

    try:
        async with source, anyio.create_task_group() as tasks:
            tasks.start_soon(make)
            yield taken()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _start(send: Send, media_type: str) -> None:
    headers = [(b"content-type", media_type.encode()), (b"x-accel-buffering", b"no")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _write(send: Send, data: bytes, last: bool = False) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": not last})
