"""A tool as clients see it, wherever it runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    title: str
    kind: Literal["server", "mcp"]
    writes: bool
    description: str
    parameters: Json
    call: Callable[[Json], Awaitable[Json]]
    """A failure is an answer too, `{"error": text}`, since the model is meant to read it."""

    def entry(self) -> Json:
        function = {
            "name": self.name,
            "description": self.description,
            "parameters": self.parameters,
        }
        return {
            "tool": self.name,
            "display_name": self.title,
            "type": self.kind,
            "permissions": {"write": self.writes},
            "definition": {"type": "function", "function": function},
        }
