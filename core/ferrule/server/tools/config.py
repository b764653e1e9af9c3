"""Reads the `mcpServers` documents that say how to start each MCP server."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ferrule.errors import InputError

_log = logging.getLogger("ferrule.server")


class Launch(BaseModel):
    """Other keys cost only a warning, since one file often serves several programs."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow")

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    timeout_ms: Annotated[float, Field(ge=1, lt=2**31)] = 30_000
    disabled: bool = False
    type: str = "stdio"


def launches(documents: Sequence[object]) -> dict[str, Launch]:
    found: dict[str, Launch] = {}
    for document in documents:
        entries = document.get("mcpServers") if isinstance(document, dict) else None
        if not isinstance(entries, dict):
            raise InputError(
                'MCP servers go under "mcpServers", by name: '
                '{"mcpServers": {"NAME": {"command": "PROGRAM"}}}.'
            )
        for name, entry in entries.items():
            launch = _checked(name, entry)
            if launch.disabled:
                continue
            if not launch.command or launch.type != "stdio":
                _log.warning("MCP server %r is skipped: it has no command to run over stdio.", name)
            elif name in found:
                _log.warning("MCP server %r is given twice. The second is skipped.", name)
            else:
                found[name] = launch
                for key in launch.model_extra or ():
                    _log.warning("MCP server %r: the unknown key %r is ignored.", name, key)
    return found


def _checked(name: str, entry: object) -> Launch:
    if not name.strip():
        raise InputError("An MCP server's name is empty. Its tools are named after it.")
    if not isinstance(entry, dict):
        raise InputError(f'MCP server {name!r} must be an object, as in {{"command": "PROGRAM"}}.')
    try:
        return Launch.model_validate(entry)
    except ValidationError as error:
        raise InputError(f"MCP server {name!r}: {first_fault(error)}.") from None


def first_fault(error: ValidationError) -> str:
    """Without the value, which may be a secret."""
    fault = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
