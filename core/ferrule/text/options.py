"""The options that shape a reply's text, checked where they enter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import InputError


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
        if not (
            isinstance(self.ignore_eos, int | np.integer | np.bool_) and self.ignore_eos in (0, 1)
        ):
            raise InputError(f"ignore_eos must be True or False, not {self.ignore_eos!r:.80}.")
        if self.stop is not None:
            if not np.iterable(self.stop):
                raise InputError(f"stop must be a list of strings, not {self.stop!r:.80}.")
            stops = [self.stop] if isinstance(self.stop, str | bytes) else list(self.stop)
            object.__setattr__(self, "stop", stops)
