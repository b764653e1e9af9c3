"""Carries the MCP SDK's messages over a child's pipes, one to a line.

The SDK's own `stdio_client` buffers a line of any length, misses a server's death while a
grandchild holds its output open, and spares the descendants of a server that exits by itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import AsyncIterator
from typing import IO

import anyio
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

from ferrule.server.tools.child import Child
from ferrule.server.tools.config import Launch

MAX_LINE = 16 << 20
MAX_UNSENT = 32 << 20
MAX_LAST_WORDS = 1000

_PIPE_CAPACITY = 1 << 20  # The most that Linux lets a program ask for.
_POLL_SECONDS = 0.1

_log = logging.getLogger("ferrule.server")


class Outbox(ObjectSendStream[SessionMessage]):
    """Sending never waits, or a server that has stopped reading would hold up timeouts too."""

    def __init__(self) -> None:
        self._unsent = bytearray()
        self._filled = asyncio.Event()

    async def send(self, item: SessionMessage) -> None:
        # A notification cancels a request that was let in, so their number is bounded as well.
        is_notification = isinstance(item.message, types.JSONRPCNotification)
        if len(self._unsent) > MAX_UNSENT and not is_notification:
            raise anyio.BrokenResourceError
        line = json.dumps(item.message.model_dump(by_alias=True, exclude_unset=True))
        self._unsent += f"{line}\n".encode()
        self._filled.set()

    async def aclose(self) -> None:
        """The pipe is the child's to close."""

    async def pour(self, pipe: IO[bytes]) -> None:
        """Returns once nothing has the pipe's other end open."""
        with contextlib.suppress(BrokenPipeError):
            while await self._filled.wait():
                await anyio.wait_writable(pipe)
                del self._unsent[: os.write(pipe.fileno(), self._unsent)]
                if not self._unsent:
                    self._filled.clear()


class Transport:
    def __init__(self, name: str, launch: Launch) -> None:
        self._name = name
        self._child = Child(launch)
        self._deliver, self.inbox = anyio.create_memory_object_stream[SessionMessage | Exception]()
        self.outbox = Outbox()
        self.ended = anyio.Event()
        self._last_words = b""
        self._warned: set[str] = set()
        # Outside the caller's cancel scope: a server may have to be read from in order to exit.
        self._writer = asyncio.create_task(self._write())
        self._readers = [asyncio.create_task(job) for job in (self._read(), self._overhear())]

    async def aclose(self) -> None:
        with (
            anyio.CancelScope(shield=True),
            contextlib.closing(self._child),
            self._deliver,
            self.inbox,
        ):
            try:
                self._writer.cancel()
                await asyncio.wait([self._writer])
                await self._child.stop()
                await asyncio.wait(self._readers, timeout=2 * _POLL_SECONDS)  # For its last words.
            finally:
                for reader in self._readers:
                    reader.cancel()
                await asyncio.wait(self._readers)

    def epitaph(self) -> str:
        """For the log alone, since what a program prints as it dies may hold secrets."""
        words = self._last_words.decode(errors="replace").strip()
        status = f"Its exit status was {self._child.status}"
        return f"{status}, and its standard error ended with {words!r}." if words else f"{status}."

    async def _write(self) -> None:
        await self.outbox.pour(self._child.stdin)
        await anyio.sleep(_POLL_SECONDS)  # Its last answer may be unread yet.
        self._end()

    async def _read(self) -> None:
        line = bytearray()
        try:
            async for chunk in self._chunks(self._child.stdout):
                for part in chunk.splitlines(keepends=True):
                    if len(line) <= MAX_LINE:
                        line += part
                    if part.endswith(b"\n"):
                        await self._take(line)
                        line.clear()
        finally:
            self._end()

    async def _take(self, line: bytearray) -> None:
        await asyncio.sleep(0)  # A burst must not keep the event loop to itself.
        if len(line) > MAX_LINE:
            return self._warn_once(f"a line of over {MAX_LINE:,} bytes")
        if line.isspace():
            return
        try:
            # Unlike pydantic's parser, this takes a string that was cut within a surrogate pair.
            data = json.loads(line.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
            message = types.jsonrpc_message_adapter.validate_python(data, by_name=False)
        except (ValueError, RecursionError):
            return self._warn_once("a line that is not JSON-RPC")
        if not isinstance(message, types.JSONRPCNotification):  # Nothing here has a use for one.
            with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                await self._deliver.send(SessionMessage(message))

    async def _overhear(self) -> None:
        async for chunk in self._chunks(self._child.stderr):
            self._last_words = (self._last_words + chunk)[-MAX_LAST_WORDS:]

    async def _chunks(self, pipe: IO[bytes]) -> AsyncIterator[bytes]:
        """Ends with the child too, since a grandchild may keep the pipe open for good."""
        exited = False
        while not exited:
            with anyio.move_on_after(_POLL_SECONDS):
                await anyio.wait_readable(pipe)
            exited = self._child.status is not None  # If so, this read gets all that it wrote.
            chunk: bytes | None = pipe.read(_PIPE_CAPACITY)
            if chunk == b"":
                return
            if chunk:
                yield chunk

    def _end(self) -> None:
        self.ended.set()
        self._deliver.close()

    def _warn_once(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            _log.warning("MCP server %r wrote %s. Such lines are skipped.", self._name, what)
