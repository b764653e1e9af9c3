"""The tools that `--tools` turns on. None of them changes anything."""

from __future__ import annotations

import contextlib
import os
import platform
from collections.abc import Callable, Sequence
from datetime import datetime

import anyio

from ferrule.errors import InputError
from ferrule.server.tools.tool import Json, Tool

PROBE_SECONDS = 5.0


def chosen(names: Sequence[str]) -> list[Tool]:
    known = [tool.name for tool in _TOOLS]
    for name in names:
        if name not in (*known, "all"):
            raise InputError(f"--tools takes {', '.join(known)} or all, not {name!r}.")
    return [tool for tool in _TOOLS if tool.name in names or "all" in names]


async def _info(params: Json) -> Json:
    return {"os": await _probed(platform.platform), "cwd": await _probed(os.getcwd)}


async def _probed(probe: Callable[[], str]) -> str:
    """Never the error's text, which a model would take for the answer."""
    with anyio.move_on_after(PROBE_SECONDS), contextlib.suppress(OSError, ValueError):
        return await anyio.to_thread.run_sync(probe, abandon_on_cancel=True) or "unknown"
    return "unknown"


async def _datetime(params: Json) -> Json:
    now = datetime.now().astimezone()
    return {
        "datetime": now.isoformat(timespec="seconds"),
        "weekday": f"{now:%A}",
        "timezone": now.tzname(),
    }


_TOOLS = (
    Tool(
        name="get_info",
        title="Get Runtime Info",
        kind="server",
        writes=False,
        description="Returns the server's operating system and working directory.",
        parameters={"type": "object", "properties": {}},
        call=_info,
    ),
    Tool(
        name="get_datetime",
        title="Get Date and Time",
        kind="server",
        writes=False,
        description="Returns the current date and time, in the server's time zone.",
        parameters={"type": "object", "properties": {}},
        call=_datetime,
    ),
)
