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
from ferrule.server.service import Service

_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}
"""The start of an item's id, and the name of what fills it."""


@dataclass
class _Item:
    kind: str
    call: dict[str, str] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    id: str = field(init=False)

    def __post_init__(self) -> None:
        self.id = f"{_KINDS[self.kind][0]}_{secrets.token_hex(12)}"

    def part(self) -> dict[str, Any]:
        part = {"type": _KINDS[self.kind][1], "text": "".join(self.texts)}
        return part | ({"annotations": []} if self.kind == "message" else {})

    def form(self, status: str) -> dict[str, Any]:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.call:
            return head | self.call | {"arguments": "".join(self.texts)}
        rest: dict[str, Any] = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | rest | {"content": [self.part()] if self.texts else []}


class ResponsesDialect:
    def __init__(self, service: Service, body: ResponsesBody) -> None:
        echoed = body.model_dump(include={"instructions", "tools", "tool_choice"})
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.settings.alias,
            "instructions": echoed["instructions"],
            "tools": echoed["tools"] or [],
            "tool_choice": echoed["tool_choice"] or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }
        self._numbers = itertools.count()
        self._open: _Item | None = None
        self._done: list[dict[str, Any]] = []

    def whole(self, result: Result) -> dict[str, Any]:
        texts = {"reasoning": result.reasoning, "message": result.text}
        items = [_Item(kind, texts=[text]) for kind, text in texts.items() if text]
        for call in result.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            items.append(_Item("function_call", _names(call.id, call.name), [arguments]))
        output = [item.form("completed") for item in items[:-1]]
        return self._ended(result, output + [item.form(_status(result)) for item in items[-1:]])

    def opening(self, prompt_tokens: int) -> Iterable[Event]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def events(self, piece: Piece) -> Iterator[Event]:
        for kind, text in ("reasoning", piece.reasoning), ("message", piece.text):
            if text:
                yield from self._add(kind, {}, text)
        for call in piece.tool_calls:
            yield from self._add("function_call", _names(call.id, call.name), call.arguments)
        if result := piece.result:
            yield from self._close(_status(result))
            yield self._event(_status(result), response=self._ended(result, self._done))

    def _add(self, kind: str, call: dict[str, str], text: str) -> Iterator[Event]:
        if not (item := self._open) or (item.kind, item.call) != (kind, call):
            yield from self._close("completed")
            item = self._open = _Item(kind, call)
            added = item.form("in_progress")
            yield self._event("output_item.added", output_index=len(self._done), item=added)
            if not call:
                yield self._within(item, "content_part.added", part=item.part())
        item.texts.append(text)
        yield self._within(item, f"{_KINDS[kind][1]}.delta", delta=text)

    def _close(self, status: str) -> Iterator[Event]:
        if not (item := self._open):
            return
        name, text = f"{_KINDS[item.kind][1]}.done", "".join(item.texts)
        if item.call:
            yield self._within(item, name, name=item.call["name"], arguments=text)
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


def _names(id: str, name: str) -> dict[str, str]:
    return {"call_id": id, "name": name}


def _status(result: Result) -> str:
    return "incomplete" if result.finish_reason == "length" else "completed"
