"""Gathers what the parser finds, until it is taken as a `Delta`."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ferrule.errors import InputError
from ferrule.text.delta import Delta, ToolCall, ToolCallPiece
from ferrule.text.documents import json_copy
from ferrule.text.parsing.scanner import BLANKS, Malformed
from ferrule.text.stops import Stops
from ferrule.text.tools import MAX_ARGUMENTS


def parse_json(text: str) -> Any:
    """Takes only what can be sent on and passed back: not 1e999, say, nor half a surrogate pair."""
    try:
        return json_copy(json.loads(text), "A call", MAX_ARGUMENTS)
    except (ValueError, RecursionError, InputError):
        raise Malformed from None


class _Trimmed:
    """Holds back the blanks at the end of a text until more follows them."""

    def __init__(self) -> None:
        self.blanks: list[str] = []

    def release(self, new: str) -> str:
        solid = new.rstrip(BLANKS)
        if not solid:
            self.blanks.append(new)
            return ""
        text = "".join(self.blanks) + solid
        self.blanks = [new[len(solid) :]]
        return text


class Parts:
    def __init__(
        self, stops: Sequence[str], make_id: Callable[[int], str] | None, single: bool = False
    ) -> None:
        """`make_id` names each call, where there can be any. With `single`, one ends the reply."""
        self.stopped = False
        self.calls: list[ToolCall] = []
        self.call: ToolCallPiece | None = None
        """The call being read, once its name is known."""
        self._stops = Stops(stops) if stops else None
        self._make_id, self._single = make_id, single
        self._answer, self._thought = _Trimmed(), _Trimmed()
        self._text = self._reasoning = ""
        self._pieces: list[ToolCallPiece] = []
        self._arguments: list[str] = []
        self._begun = 0
        self._said = self._reasoned = False

    def take(self) -> Delta:
        delta = Delta(self._text, self._reasoning, tuple(self._pieces))
        self._text = self._reasoning = ""
        self._pieces.clear()
        return delta

    def text(self, new: str) -> None:
        if self.stopped:
            return
        if self._stops:
            new = self._stops.release(new)
            self.stopped = self._stops.found
        # Blanks before a call are layout.
        self._show(self._answer.release(new) if self._make_id else new)
        if self.stopped:
            self.close()

    def reasoning(self, new: str) -> None:
        if not self.stopped and (text := self._thought.release(new)):
            self._reasoning += text
            self._reasoned = True

    def begin_reasoning(self) -> None:
        self._thought.blanks = ["\n\n"] if self._reasoned else []

    def resume_text(self) -> None:
        """Parts the text that follows a call, or starts a message, from the text before it."""
        if self._said and not any(self._answer.blanks):
            self.text("\n")

    def begin_call(self, name: str) -> None:
        assert self._make_id
        self.call = ToolCallPiece(self._begun, self._make_id(self._begun), name, "")
        self._begun += 1
        self._arguments = []
        self.arguments("")

    def arguments(self, fragment: str, whole: bool = False) -> None:
        assert self.call
        if self.stopped:
            return
        self._arguments.append(fragment)
        if self._pieces and self._pieces[-1].index == self.call.index:
            fragment = self._pieces.pop().arguments + fragment
        self._pieces.append(replace(self.call, arguments=fragment, whole=whole))

    def end_call(self) -> None:
        assert self.call
        if not self.stopped:
            arguments = parse_json("".join(self._arguments))
            if not isinstance(arguments, dict):
                raise Malformed
            self.calls.append(ToolCall(self.call.id, self.call.name, arguments))
            self.arguments("", whole=True)
            self._release_stop()
            self._answer.blanks = []
            self.stopped = self._single
        self.call = None

    def close(self) -> None:
        self._release_stop()
        self._show("".join(self._answer.blanks))
        self._answer.blanks = []

    def _release_stop(self) -> None:
        if self._stops:
            held, self._stops.held = self._stops.held, ""
            self._show(self._answer.release(held))

    def _show(self, text: str) -> None:
        if text:
            self._text += text
            self._said = True
