"""The options that shape a reply's text, checked where they enter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ferrule.errors import InputError
from ferrule.text.documents import json_object, source_text
from ferrule.text.grammar.schema import MAX_PATTERN
from ferrule.text.tokenizer import check_text
from ferrule.text.tools import plain_choice, plain_tools

_TEXT_LIMITS = {"regex": MAX_PATTERN, "grammar": 1 << 18, "reasoning_budget_message": 1 << 16}


@dataclass(frozen=True)
class ReplyOptions:
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_budget: int | None = None
    reasoning_budget_message: str | None = None

    def __post_init__(self) -> None:
        for name in ("ignore_eos", "parallel_tool_calls"):
            flag = getattr(self, name)
            if not (isinstance(flag, Integral | np.bool_) and flag in (0, 1)):
                raise InputError(f"{name} must be True or False, not {flag!r:.80}.")
        if self.stop is not None:
            object.__setattr__(self, "stop", _stops(self.stop))
        if self.reasoning_budget is not None:
            object.__setattr__(self, "reasoning_budget", _budget(self.reasoning_budget))
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", json_object(self.json_schema, "json_schema"))
        for name, limit in _TEXT_LIMITS.items():
            if (text := getattr(self, name)) is not None:
                object.__setattr__(self, name, source_text(text, name, limit))
        tools = [] if self.tools is None else plain_tools(self.tools)
        object.__setattr__(self, "tools", tools or None)
        if self.tool_choice is not None:
            object.__setattr__(self, "tool_choice", plain_choice(self.tool_choice, tools))
        shapes = [n for n in ("json_schema", "regex", "grammar") if getattr(self, n) is not None]
        if len(shapes) > 1:
            raise InputError(f"An answer can follow only one of {' and '.join(shapes)}.")


def _stops(stop: Any) -> list[str]:
    if not np.iterable(stop):
        raise InputError(f"stop must be a list of strings, not {stop!r:.80}.")
    stops: list[Any] = [stop] if isinstance(stop, str | bytes) else list(stop)
    for text in stops:
        check_text(text, "A stop string")
        if not text:
            raise InputError("A stop string is empty, so it would end every reply at once.")
    return stops


def _budget(budget: Any) -> int:
    if isinstance(budget, bool) or not isinstance(budget, Integral) or int(budget) < 0:
        raise InputError(
            "reasoning_budget must be a count of tokens, 0 or more, or left out for no limit, "
            f"not {budget!r:.80}."
        )
    return int(budget)
