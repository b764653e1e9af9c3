"""Turns the picture parts of a request's messages into `Picture`s, within limits.

The library would open a string as a path, so no part leaves here but text and decoded pictures.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence

import anyio
from anyio.from_thread import check_cancelled
from starlette.concurrency import run_in_threadpool

from ferrule.errors import InputError
from ferrule.media.pictures import count_pixels, data_url_bytes, is_data_url, open_picture
from ferrule.server.conversations import NO_DOCUMENT, Message
from ferrule.server.fetching import Fetcher, Host

MAX_PICTURES = 100
MAX_PIXELS = 1 << 27
"""Of all of a request's pictures."""
HELD_PIXELS = 1 << 29
"""Of all requests'. A few kilobytes of PNG decode to 200 MB, so the limit on bodies is none."""

_SHARE = 1 << 20
_LINK = re.compile(r"https?://", re.IGNORECASE)
_TYPES = "image_url", "image"
_NO_IMAGE = "[image left out: the model takes only text]"
_PART = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,DATA"}}'


class Pictures:
    def __init__(self, model: str, sees: bool, hosts: frozenset[Host]) -> None:
        self._model = model
        self._sees = sees
        self._notes = {"file": NO_DOCUMENT} | dict.fromkeys(() if sees else _TYPES, _NO_IMAGE)
        self._fetcher = Fetcher(hosts)
        self._decoders = anyio.CapacityLimiter(2)
        self._shares = anyio.Semaphore(HELD_PIXELS // _SHARE, fast_acquire=True)
        self._queue = anyio.Lock()

    @contextlib.asynccontextmanager
    async def opened(self, messages: Sequence[Message]) -> AsyncIterator[Sequence[Message]]:
        """The pixels count as held until the block ends. It waits for room before it decodes."""
        parted = any(isinstance(message.get("content"), list) for message in messages)
        if parted:
            messages = await run_in_threadpool(lambda: [_noted(x, self._notes) for x in messages])
        if not (parted and (sources := await run_in_threadpool(_sources, messages))):
            yield messages
            return
        if not self._sees:
            raise InputError(
                f"{self._model} takes only text, but the request has an image. Leave it out, or "
                "serve a model that can see, with its projector (--mmproj)."
            )
        links = {name: source for name, source in sources.items() if _LINK.match(source)}
        fetched = await self._fetcher.fetch(links) if links else {}
        files, pixels = await run_in_threadpool(_measured, sources, fetched)
        async with self._room(pixels):
            yield await anyio.to_thread.run_sync(_decoded, messages, files, limiter=self._decoders)

    @contextlib.asynccontextmanager
    async def _room(self, pixels: int) -> AsyncIterator[None]:
        with contextlib.ExitStack() as held:
            # One gathers at a time, or two could each hold a part and wait for the other's.
            async with self._queue:
                for _ in range(-(-pixels // _SHARE)):
                    await self._shares.acquire()
                    held.callback(self._shares.release)
            yield


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _noted(message: Message, notes: Mapping[str, str]) -> Message:
    """In a tool's result, a part that the model cannot read becomes the note for its type."""

    def noted(part: object) -> object:
        note = isinstance(part, dict) and notes.get(str(part.get("type")))
        return {"type": "text", "text": note} if note else part

    if message.get("role") != "tool" or not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [*map(noted, content)]}


def _others(messages: Sequence[Message]) -> Iterator[tuple[int, object]]:
    for index, message in enumerate(messages):
        if isinstance(content := message.get("content"), list):
            yield from ((index, part) for part in content if not _is_text(part))


def _sources(messages: Sequence[Message]) -> dict[str, str]:
    """In order, by the names that errors call them."""
    sources: dict[str, str] = {}
    for index, part in _others(messages):
        kind = part.get("type") if isinstance(part, dict) else None
        source = part.get(kind) if isinstance(part, dict) and kind in _TYPES else None
        source = source.get("url") if isinstance(source, dict) else source
        if not isinstance(source, str):
            raise InputError(
                f"messages[{index}] has a part of type {kind!r:.80} that is neither text nor an "
                f"image such as {_PART}."
            )
        if len(sources) == MAX_PICTURES:
            raise InputError(f"The request has over {MAX_PICTURES} images. Leave some out.")
        sources[f"Image {len(sources) + 1} of the request"] = source
    return sources


def _measured(
    sources: Mapping[str, str], fetched: Mapping[str, bytes]
) -> tuple[dict[str, bytes], int]:
    """The files, and how many pixels their headers say that they have."""
    files = {
        name: fetched[name] if name in fetched else _file(name, sources[name]) for name in sources
    }
    pixels = sum(count_pixels(file, name) for name, file in files.items())
    if pixels > MAX_PIXELS:
        raise InputError(
            f"The request's images are too large: they have {pixels:,} pixels in all, and the "
            f"limit is {MAX_PIXELS:,}. Scale them down, or leave some out."
        )
    return files, pixels


def _file(name: str, source: str) -> bytes:
    if is_data_url(source):
        return data_url_bytes(source, name)
    if "." in source or ":" in source:
        raise InputError(
            f"{name} is neither data nor an http URL, and the server opens no files. "
            "Send it as data:image/png;base64,DATA."
        )
    return data_url_bytes(f"data:;base64,{source}", name)  # As llama-server's clients may send it.


def _decoded(messages: Sequence[Message], files: Mapping[str, bytes]) -> list[Message]:
    waiting = iter(files.items())

    def decoded(part: object) -> object:
        if _is_text(part):
            return part
        check_cancelled()
        name, file = next(waiting)
        return {"type": "image", "image": open_picture(file, name=name)}

    return [
        message | {"content": [*map(decoded, content)]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]
