"""What a reply is made of, as it arrives and once it is whole."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolCallPiece:
    """Part of a call. Every piece has the call's `index`, `id` and `name`."""

    index: int
    id: str
    name: str
    arguments: str
    """The pieces of one call join up to a JSON object."""
    whole: bool = False
    """On the last piece of a call that the result will have. A malformed call never gets one."""


class Delta(NamedTuple):
    """What one token adds to a reply. It is false when that is nothing."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCallPiece, ...] = ()

    def __bool__(self) -> bool:
        return any(self)
