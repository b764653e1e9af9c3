"""OpenAI's chat completions."""

from __future__ import annotations

import json
import math
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ferrule.engine.logprobs import Logprob
from ferrule.engine.results import Piece, Result
from ferrule.server.bodies import Body, Many, Sampling
from ferrule.server.events import Event
from ferrule.server.metrics import timings
from ferrule.server.refusals import Refusal
from ferrule.server.service import Chat, Service


class StreamOptions(Body):
    include_usage: bool | None = None


class NamedSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def schema_to_hold(self, field: str) -> dict[str, Any] | None:
        given = self.json_schema.definition if self.json_schema else self.definition
        if self.type == "json_schema" and given is None:
            raise Refusal(400, f"{field} needs its schema.", field)
        return None if self.type == "text" else {"type": "object"} if given is None else given


def effort_variables(effort: str | None) -> dict[str, Any]:
    if effort == "none":
        return {"enable_thinking": False}
    return {} if effort is None else {"enable_thinking": True, "reasoning_effort": effort}


class ChatBody(Sampling):
    messages: Many[dict[str, Any]]
    tools: Many[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream_options: StreamOptions | None = None
    reasoning_effort: str | None = None
    reasoning_format: Literal["auto", "deepseek", "none", "deepseek-legacy"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    functions: None = None
    continue_final_message: Literal[False] | None = None

    def chat(self) -> Chat:
        variables = effort_variables(self.reasoning_effort)
        variables |= {"add_generation_prompt": False} if self.add_generation_prompt is False else {}
        return Chat(self.messages, variables | (self.chat_template_kwargs or {}))

    def options(self) -> dict[str, Any]:
        schema = self.response_format and self.response_format.schema_to_hold("response_format")
        if schema is not None and self.json_schema is not None:
            raise Refusal(400, "Give response_format or json_schema, not both.", "json_schema")
        return super().options() | {
            "json_schema": self.json_schema if schema is None else schema,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


class Completion:
    """What the two kinds of completion share."""

    def __init__(self, service: Service, prefix: str, stream: StreamOptions | None) -> None:
        self.service = service
        self._id = f"{prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._counts = bool(stream and stream.include_usage)

    def envelope(self, kind: str, *choices: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self.service.settings.alias,
            "choices": [{"index": 0, **choice} for choice in choices],
        }

    def closing(self, last: dict[str, Any], result: Result) -> Iterator[Event]:
        yield last | {"timings": timings(result)}
        if self._counts:
            yield last | {"choices": []} | accounts(result)
        yield "[DONE]"


def accounts(result: Result) -> dict[str, Any]:
    prompt, reply = result.stats.prompt_tokens, len(result.tokens)
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": reply,
        "total_tokens": prompt + reply,
        "prompt_tokens_details": {"cached_tokens": result.stats.cached_tokens},
    }
    return {"usage": usage, "timings": timings(result)}


def finite(logprob: float) -> float:
    """JSON has no infinity, and this is what OpenAI sends for one."""
    return logprob if math.isfinite(logprob) else -9999.0


class ChatDialect(Completion):
    def __init__(self, service: Service, body: ChatBody) -> None:
        super().__init__(service, "chatcmpl", body.stream_options)
        self._scores = body.logprobs
        self._calls: set[int] = set()
        self._format = body.reasoning_format or service.settings.reasoning_format
        self._thinking = False

    def whole(self, result: Result) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": ""}
        message |= self._texts(result, ends=True)
        if result.tool_calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                _call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
                for call in result.tool_calls
            ]
        choice = {"message": message, "finish_reason": result.finish_reason}
        choice |= self._logprobs(result.logprobs)
        return self.envelope("chat.completion", choice) | accounts(result)

    def opening(self, prompt_tokens: int, cached_tokens: int | None) -> Iterable[Event]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def events(self, piece: Piece) -> Iterator[Event]:
        calls = []
        for call in piece.tool_calls:
            # Clients join up every string that they get, so a name must come only once.
            rest = {"function": {"arguments": call.arguments}}
            first = _call(call.id, call.name, call.arguments)
            calls.append({"index": call.index} | (rest if call.index in self._calls else first))
            self._calls.add(call.index)
        delta = self._texts(piece, ends=bool(calls or piece.result))
        delta |= {"tool_calls": calls} if calls else {}
        if delta or piece.logprobs:
            yield self._chunk(delta, **self._logprobs(piece.logprobs))
        if result := piece.result:
            yield from self.closing(self._chunk({}, finish_reason=result.finish_reason), result)

    def _texts(self, part: Piece | Result, ends: bool) -> dict[str, Any]:
        """In the content, reasoning has the tags that clients look for, whatever the model's."""
        inline = part.reasoning if self._format in ("none", "deepseek-legacy") else ""
        if inline and not self._thinking:
            inline, self._thinking = f"<think>{inline}", True
        if self._thinking and (part.text or ends):
            inline, self._thinking = f"{inline}</think>", False
        apart = "" if self._format == "none" else part.reasoning
        texts = {"reasoning_content": apart, "content": inline + part.text}
        return {name: text for name, text in texts.items() if text}

    def _chunk(self, delta: dict[str, Any], **rest: Any) -> dict[str, Any]:
        return self.envelope(
            "chat.completion.chunk", {"delta": delta, "finish_reason": None, **rest}
        )

    def _logprobs(self, entries: list[Logprob]) -> dict[str, Any]:
        def scored(token: int, logprob: float) -> dict[str, Any]:
            data = self.service.spelling(token)
            return {
                "token": data.decode(errors="replace"),
                "bytes": [*data],
                "logprob": finite(logprob),
            }

        content = [
            scored(entry.token, entry.logprob)
            | {"top_logprobs": [scored(*x) for x in entry.top.items()]}
            for entry in entries
        ]
        return {"logprobs": {"content": content} if self._scores else None}


def _call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
