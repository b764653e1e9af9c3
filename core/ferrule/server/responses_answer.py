"""An answer of OpenAI's responses API: a list of items, each added, filled and done."""

from __future__ import annotations

import itertools
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ferrule.engine.results import Piece, Result
from ferrule.server.events import Event
from ferrule.server.metrics import timings
from ferrule.server.responses_body import ResponsesBody
from ferrule.server.responses_tools import Custom, CustomInput, flat_name
from ferrule.server.service import Service

_CUSTOM = "custom_tool_call"
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    _CUSTOM: ("ctc", "custom_tool_call_input"),
}
"""The start of an item's id, and the name of what fills it."""


@dataclass
class _Item:
    kind: str
    call: dict[str, str] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    id: str = field(init=False)
    whole: bool = False
    """Whether it is a call that was read to its end, and found sound."""
    custom: CustomInput = field(default_factory=CustomInput)

    def __post_init__(self) -> None:
        self.id = f"{_KINDS[self.kind][0]}_{secrets.token_hex(12)}"

    def add(self, text: str, last: bool = False) -> str:
        """Gives what the client is to add."""
        self.texts.append(self.custom.feed(text, last) if self.kind == _CUSTOM else text)
        return self.texts[-1]

    def filling(self) -> dict[str, str]:
        """Of a call."""
        return {"input" if self.kind == _CUSTOM else "arguments": "".join(self.texts)}

    def status(self, result: Result | None) -> str:
        """`result` is given to the last item."""
        if self.call:
            return "completed" if self.whole else "incomplete"
        return _status(result) if result else "completed"

    def part(self) -> dict[str, Any]:
        part = {"type": _KINDS[self.kind][1], "text": "".join(self.texts)}
        return part | ({"annotations": []} if self.kind == "message" else {})

    def form(self, status: str) -> dict[str, Any]:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.call:
            return head | self.call | self.filling()
        rest: dict[str, Any] = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | rest | {"content": [self.part()] if self.texts else []}


class ResponsesDialect:
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        # By way of JSON, since a field that Ferrule does not know may hold a NaN.
        names = {"instructions", "tools", "tool_choice"}
        echoed = json.loads(body.model_dump_json(include=names, exclude_unset=True))
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.settings.alias,
            "instructions": echoed.get("instructions"),
            "tools": echoed.get("tools") or [],
            "tool_choice": echoed.get("tool_choice") or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }
        self._tools = {flat_name(space, x.name): (space, x) for space, x in body.callables()}
        self._numbers = itertools.count()
        self._open: _Item | None = None
        self._done: list[dict[str, Any]] = []

    def whole(self, result: Result) -> dict[str, Any]:
        texts = {"reasoning": result.reasoning, "message": result.text}
        items = [_Item(kind, texts=[text]) for kind, text in texts.items() if text]
        for call in result.tool_calls:
            items.append(_Item(*self._call(call.id, call.name), whole=True))
            items[-1].add(json.dumps(call.arguments, ensure_ascii=False), last=True)
        output = [item.form(item.status(result if item is items[-1] else None)) for item in items]
        return self._ended(result, output)

    def opening(self, prompt_tokens: int, cached_tokens: int | None) -> Iterable[Event]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def events(self, piece: Piece) -> Iterator[Event]:
        for kind, text in ("reasoning", piece.reasoning), ("message", piece.text):
            if text:
                yield from self._add(kind, {}, text)
        for call in piece.tool_calls:
            yield from self._add(*self._call(call.id, call.name), call.arguments, call.whole)
        if result := piece.result:
            yield from self._close(result)
            yield self._event(_status(result), response=self._ended(result, self._done))

    def _call(self, id: str, name: str) -> tuple[str, dict[str, str]]:
        """Its item's type, and the names that the client knows it by."""
        space, tool = self._tools.get(name, (None, None))
        names = {"call_id": id, "name": tool.name if tool else name}
        kind = _CUSTOM if isinstance(tool, Custom) else "function_call"
        return kind, names | ({"namespace": space} if space else {})

    def _add(
        self, kind: str, call: dict[str, str], text: str, whole: bool = False
    ) -> Iterator[Event]:
        if not (item := self._open) or (item.kind, item.call) != (kind, call):
            yield from self._close(None)
            item = self._open = _Item(kind, call)
            added = item.form("in_progress")
            yield self._event("output_item.added", output_index=len(self._done), item=added)
            if not call:
                yield self._within(item, "content_part.added", part=item.part())
        item.whole = whole
        if delta := item.add(text):
            yield self._within(item, f"{_KINDS[kind][1]}.delta", delta=delta)

    def _close(self, result: Result | None) -> Iterator[Event]:
        if not (item := self._open):
            return
        if delta := item.add("", last=True):
            yield self._within(item, f"{_KINDS[item.kind][1]}.delta", delta=delta)
        name, text, status = (
            f"{_KINDS[item.kind][1]}.done",
            "".join(item.texts),
            item.status(result),
        )
        if item.call:
            yield self._within(item, name, name=item.call["name"], **item.filling())
        else:
            yield self._within(item, name, text=text)
            yield self._within(item, "content_part.done", part=item.part())
        yield self._event("output_item.done", output_index=len(self._done), item=item.form(status))
        self._done.append(item.form(status))

    def _within(self, item: _Item, event: str, /, **fields: Any) -> Event:
        fields |= {} if item.call else {"content_index": 0}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return self._event(event, item_id=item.id, output_index=len(self._done), **fields)

    def _event(self, event: str, /, **fields: Any) -> Event:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _ended(self, result: Result, output: list[dict[str, Any]]) -> dict[str, Any]:
        stats, status = result.stats, _status(result)
        usage = {
            "input_tokens": stats.prompt_tokens,
            "input_tokens_details": {"cached_tokens": stats.cached_tokens},
            "output_tokens": len(result.tokens),
            "total_tokens": stats.prompt_tokens + len(result.tokens),
        }
        why = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"status": status, "incomplete_details": why, "output": output, "usage": usage}
        return self._head | ending | {"timings": timings(result)}


def _status(result: Result) -> str:
    return "incomplete" if result.finish_reason == "length" else "completed"
