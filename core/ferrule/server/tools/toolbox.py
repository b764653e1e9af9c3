"""All the tools by name, and the MCP servers behind them from start-up to shutdown."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from types import FrameType

import anyio

from ferrule.server.tools.config import Launch
from ferrule.server.tools.mcp_server import McpServer
from ferrule.server.tools.tool import Tool

DRAIN_SECONDS = 2.0

_log = logging.getLogger("ferrule.server")


class Toolbox:
    def __init__(self, builtin: Sequence[Tool], launches: Mapping[str, Launch]) -> None:
        self._tools = {tool.name: tool for tool in builtin}
        self._launches = launches
        self._listed = asyncio.Event()

    async def tools(self) -> Mapping[str, Tool]:
        await self._listed.wait()
        return self._tools

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Servers are listed in the background, so a slow one delays no other route."""
        servers = [McpServer(name, launch) for name, launch in self._launches.items()]
        stopping = anyio.CancelScope()
        task = asyncio.create_task(self._run(servers, stopping))
        try:
            # uvicorn ends the lifespan only after the last request, which may wait on a tool.
            with _after_exit_signal(DRAIN_SECONDS, stopping.cancel):
                yield
        finally:
            stopping.cancel()
            await task

    async def _run(self, servers: Sequence[McpServer], stopping: anyio.CancelScope) -> None:
        try:
            with stopping:
                async with anyio.create_task_group() as group:
                    for server in servers:
                        group.start_soon(server.run)
                    for server in servers:  # In the order given, whichever is ready first.
                        self._add(server.name, await server.tools())
                    self._listed.set()
        finally:
            self._listed.set()

    def _add(self, server: str, tools: Sequence[Tool]) -> None:
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                _log.warning("MCP server %r: %r is skipped: the name is taken.", server, tool.name)


@contextlib.contextmanager
def _after_exit_signal(seconds: float, act: Callable[[], None]) -> Iterator[None]:
    """The signal still reaches the handler that was there before."""
    loop = asyncio.get_running_loop()

    def relay(number: int, frame: FrameType | None) -> None:
        loop.call_soon_threadsafe(loop.call_later, seconds, act)
        signal.signal(number, before.pop(number))
        signal.raise_signal(number)

    numbers: tuple[int, ...] = signal.SIGINT, signal.SIGTERM
    before = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        signal.signal(number, relay)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is relay:
                signal.signal(number, before[number])
