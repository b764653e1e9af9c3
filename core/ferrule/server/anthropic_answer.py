"""An answer of Anthropic's messages API: a list of blocks, each opened, filled and closed."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from ferrule.engine.results import Piece, Result
from ferrule.server.anthropic_body import MessagesBody
from ferrule.server.events import Event
from ferrule.server.service import Service

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesDialect:
    def __init__(self, service: Service, body: MessagesBody) -> None:
        self._service = service
        self._body = body
        self._index = -1
        self._open: dict[str, Any] | None = None

    def whole(self, result: Result) -> dict[str, Any]:
        blocks = [_thought(result.reasoning)] if result.reasoning else []
        blocks += [_text(result.text)] if result.text else []
        blocks += [_use(call.id, call.name, call.arguments) for call in result.tool_calls]
        return self._message(blocks, _spent(result)) | self._stop(result)

    def opening(self, prompt_tokens: int, cached_tokens: int | None) -> Iterable[Event] | None:
        if cached_tokens is None:
            return None
        usage = _usage(prompt_tokens, cached_tokens, 0)
        return [{"type": "message_start", "message": self._message([], usage)}]

    def events(self, piece: Piece) -> Iterator[Event]:
        if piece.reasoning:
            yield from self._add(_thought(""), type="thinking_delta", thinking=piece.reasoning)
        if piece.text:
            yield from self._add(_text(""), type="text_delta", text=piece.text)
        for call in piece.tool_calls:
            block = _use(call.id, call.name, {})
            yield from self._add(block, type="input_json_delta", partial_json=call.arguments)
        if result := piece.result:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._stop(result), "usage": _spent(result)}
            yield {"type": "message_stop"}

    def _add(self, block: dict[str, Any], **delta: str) -> Iterator[Event]:
        if block != self._open:
            yield from self._close()
            self._index, self._open = self._index + 1, block
            yield {"type": "content_block_start", "index": self._index, "content_block": block}
        yield {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Event]:
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, blocks: list[dict[str, Any]], usage: dict[str, int]) -> dict[str, Any]:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._service.settings.alias,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop(self, result: Result) -> dict[str, Any]:
        word = self._service.stop_word(result, self._body.options())
        reason = "stop_sequence" if word else _REASONS[result.finish_reason]
        return {"stop_reason": reason, "stop_sequence": word}


def _usage(prompt: int, cached: int, output: int) -> dict[str, int]:
    """Cached tokens are counted apart from the rest of the input."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
    }


def _spent(result: Result) -> dict[str, int]:
    return _usage(result.stats.prompt_tokens, result.stats.cached_tokens, len(result.tokens))


def _thought(text: str) -> dict[str, Any]:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _use(id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}
