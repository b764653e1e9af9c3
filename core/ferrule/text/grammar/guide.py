"""Follows a reply through its grammars: the reasoning, then an answer or calls.

Each part has a grammar of its own, and the parts that could come next are followed side by
side. In one grammar, llguidance's lexer would commit to the longest match, and an answer that
starts like `<think>` could not be written.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ferrule.errors import InputError
from ferrule.text.grammar.matcher import Mask, Matcher

Kind = Literal["reasoning", "answer", "calls"]


@dataclass(frozen=True)
class Stage:
    kind: Kind
    matcher: Matcher
    following: Sequence[Stage] = ()
    """What may come once its grammar is complete. With nothing, the reply may end here."""


class Guide:
    def __init__(self, stages: Sequence[Stage], vocabulary: int, ends: Sequence[int]) -> None:
        self._vocabulary, self._ends = vocabulary, list(ends)
        self._name = stages[-1].matcher.name
        self._live = _entered(stages)

    @property
    def exhausted(self) -> bool:
        """Whether the reply is complete, and nothing could be added to it."""
        matchers = [stage.matcher for stage in self._live]
        return any(m.complete for m in matchers) and not any(m.allowed().any() for m in matchers)

    def allowed(self) -> Mask:
        mask = np.zeros(self._vocabulary, np.bool_)
        for stage in self._live:
            spelled = stage.matcher.allowed()
            mask[: len(spelled)] |= spelled
            if not stage.following and stage.matcher.complete:
                mask[self._ends] = True
        if not mask.any():
            raise InputError(
                f"{self._name} cannot be enforced: none of the model's tokens can continue the "
                "reply. It may have a rule with no way out, or a character with no token."
            )
        return mask

    def consume(self, tokens: list[int]) -> bool:
        live: list[Stage] = []
        for stage in self._live:
            if stage.matcher.consume(tokens):
                moves_on = stage.following and stage.matcher.complete
                live += _entered(stage.following) if moves_on else [stage]
        self._live = live
        return bool(live)

    def settle(self, kind: Kind) -> None:
        """The parser has taken the text for `kind`, whatever else it could have begun."""
        self._live = [stage for stage in self._live if stage.kind == kind] or self._live

    def end_reasoning(self) -> None:
        self._live = _entered([after for stage in self._live for after in stage.following])


def _entered(stages: Sequence[Stage]) -> list[Stage]:
    return [replace(stage, matcher=stage.matcher.copy()) for stage in stages]
