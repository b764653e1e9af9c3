"""What generation gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    prompt_seconds: float
    """Up to and including the choice of the first token."""
    decode_seconds: float
    """For all later tokens. Time that a stream spends waiting to be read is not counted."""
    cached_tokens: int = 0
    """Prompt tokens that were not computed again."""


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]
    """All that were generated, those of a stop string too, but not an end-of-turn token."""
    finish_reason: FinishReason
    """An end-of-turn token or a stop string is "stop"; `max_tokens` or a full context, "length"."""
    stats: Stats


@dataclass(frozen=True)
class Piece:
    """Part of a stream. The texts join up to the result's."""

    text: str
    result: Result | None = None
    """On the last piece only."""
