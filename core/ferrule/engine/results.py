"""What generation gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ferrule.engine.logprobs import Logprob
from ferrule.text import ToolCall, ToolCallPiece

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Stats:
    """What a request cost."""

    prompt_tokens: int
    prompt_seconds: float
    """Up to and including the choice of the first token."""
    decode_seconds: float
    """For all later tokens. Only the steps that it took part in are counted."""
    cached_tokens: int = 0
    """Prompt tokens that were not computed again."""
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Result:
    """A finished reply."""

    text: str
    tokens: list[int]
    """All that were generated, those of a stop string too, but not an end-of-turn token."""
    finish_reason: FinishReason
    """An end-of-turn token or a stop string is "stop", or after a call "tool_calls"; `max_tokens`
    or a full context, "length"."""
    stats: Stats
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt: list[int] = field(default_factory=list, repr=False)
    """Its token ids."""
    prompt_logprobs: list[Logprob] = field(default_factory=list, repr=False)
    """Of every token of the prompt but the first."""


@dataclass(frozen=True)
class Piece:
    """Part of a stream. Each field joins up to the result's."""

    text: str
    result: Result | None = None
    """On the last piece only."""
    reasoning: str = ""
    tool_calls: list[ToolCallPiece] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
