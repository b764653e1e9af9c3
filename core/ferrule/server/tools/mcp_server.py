"""One MCP server over time: listed once, then started whenever a call finds it stopped."""

from __future__ import annotations

import contextlib
import functools
import logging
from dataclasses import dataclass, field
from importlib.metadata import version

import anyio
from mcp import ClientSession, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from pydantic import ValidationError

from ferrule.server.tools import results
from ferrule.server.tools.config import Launch, first_fault
from ferrule.server.tools.tool import Json, Tool
from ferrule.server.tools.transport import Transport

START_SECONDS = 10.0
COOLDOWN_SECONDS = 5.0
MAX_TOOLS = 1024

_SHUT_DOWN = "was stopped, as Ferrule is shutting down"

_log = logging.getLogger("ferrule.server")


@dataclass
class _Life:
    """One start of the process, which all the calls that wait for it share."""

    lists: bool = False
    wanted: anyio.Event = field(default_factory=anyio.Event)
    settled: anyio.Event = field(default_factory=anyio.Event)
    session: ClientSession | None = None
    failure: str | None = None


class McpServer:
    """The SDK's session must open and close in one task, so `run` owns it and calls borrow it."""

    def __init__(self, name: str, launch: Launch) -> None:
        self.name = name
        self._launch = launch
        self._tools: list[Tool] = []
        self._warm_up = _Life(lists=True)
        self._life = _Life()

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            await self._live(self._warm_up)
            while True:
                life = self._life
                await life.wanted.wait()
                await self._live(life)
                if life.session is None:
                    await anyio.sleep(COOLDOWN_SECONDS)
                    self._life = _Life()
        finally:
            for life in (self._warm_up, self._life):
                life.session, life.failure = None, _SHUT_DOWN
                life.settled.set()

    async def tools(self) -> list[Tool]:
        await self._warm_up.settled.wait()
        return self._tools

    async def _live(self, life: _Life) -> None:
        try:
            transport = Transport(self.name, self._launch)
        except (OSError, ValueError) as error:
            life.failure = f"could not start: {error}"
            life.settled.set()
            return _log.warning("MCP server %r %s.", self.name, life.failure)
        session = ClientSession(
            transport.inbox,
            transport.outbox,
            client_info=types.Implementation(name="ferrule", version=version("ferrule")),
            validate_tool_results=False,  # It would list the tools again after every start.
        )
        async with contextlib.aclosing(transport), session:
            await self._start(life, session)
            if life.session and not life.lists:
                try:
                    await transport.ended.wait()
                finally:  # Before the session closes, which wakes the calls that will report it.
                    crashed = transport.ended.is_set()
                    life.failure = "stopped unexpectedly" if crashed else _SHUT_DOWN
                    self._life = _Life()
        if life.failure:
            _log.warning("MCP server %r %s. %s", self.name, life.failure, transport.epitaph())

    async def _start(self, life: _Life, session: ClientSession) -> None:
        try:
            with anyio.fail_after(START_SECONDS):
                await session.initialize()
                if life.lists:
                    self._tools = await self._list(session)
            life.session = session
        except TimeoutError:
            life.failure = f"could not start: it was not ready within {START_SECONDS:g} s"
        except Exception as error:  # The SDK has no one type for a server that misbehaves.
            life.failure = f"could not start: {_cause(error)}"
        life.settled.set()

    async def _list(self, session: ClientSession) -> list[Tool]:
        tools: list[Tool] = []
        params = None
        while True:
            page = await session.list_tools(params=params)
            tools += map(self._offered, page.tools)
            if len(tools) > MAX_TOOLS:
                raise RuntimeError(f"it lists over {MAX_TOOLS:,} tools")
            if not page.next_cursor:
                return tools
            params = types.PaginatedRequestParams(cursor=page.next_cursor)

    def _offered(self, tool: types.Tool) -> Tool:
        name = f"{self.name}_{tool.name}"
        return Tool(
            name=name,
            title=name,
            kind="mcp",
            writes=not (tool.annotations and tool.annotations.read_only_hint),
            description=tool.description or "",
            parameters=tool.input_schema,
            call=functools.partial(self._call, tool.name),
        )

    async def _call(self, tool: str, params: Json) -> Json:
        life, timeout_ms = self._life, self._launch.timeout_ms
        life.wanted.set()
        await life.settled.wait()
        if life.session is None:
            return self._error(life.failure)
        try:
            # However a call is cancelled, the SDK tells the server and drops a late answer.
            with anyio.fail_after(timeout_ms / 1000):
                return results.answer(await life.session.call_tool(tool, params))
        except TimeoutError:
            return self._error(f"timed out after {timeout_ms:,.0f} ms")
        except ConnectionClosedError:
            return self._error(life.failure or "is not taking calls")
        except Exception as error:
            return self._error(f"failed: {_cause(error)}")

    def _error(self, what: str | None) -> Json:
        return {"error": f"MCP server {self.name!r} {what}."}


def _cause(error: Exception) -> str:
    if isinstance(error, ConnectionClosedError):
        return "it closed the connection"
    if isinstance(error, MCPError):
        return f"{error.message} (error {error.code})"
    if isinstance(error, ValidationError):
        return f"its answer breaks the protocol, at {first_fault(error)}"
    return str(error)
