"""Mends the conversations that agents send, where a chat template would refuse them."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ferrule.errors import InputError
from ferrule.server.refusals import Refusal
from ferrule.text.documents import json_object
from ferrule.text.messages import plain_messages
from ferrule.text.tools import MAX_ARGUMENTS

Message = dict[str, Any]
Content = str | list[dict[str, Any]]
"""It is a list of parts only if it has a picture."""

NO_DOCUMENT = "[document left out: the model takes only text]"
"""A tool's result stays in an agent's history, so a refusal would fail every later turn."""

_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: [\w-]+=[^;\s]*;)*\s*")
"""Claude Code opens its system prompt with it. It differs each time, so no prefix would match."""


def picture(url: str) -> Content:
    return [{"type": "image_url", "image_url": url}]


def joined(contents: Iterable[Content], separator: str = "\n\n") -> Content:
    """The separator goes between texts that meet."""
    runs: list[list[str] | dict[str, Any]] = []
    for content in contents:
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        for index, part in enumerate(parts):
            if part["type"] != "text":
                runs.append(part)
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(part["text"] if index else separator + part["text"])
            else:
                runs.append([part["text"]])
    parts = [{"type": "text", "text": "".join(x)} if isinstance(x, list) else x for x in runs]
    if any(part["type"] != "text" for part in parts):
        return parts
    return parts[0]["text"] if parts else ""


def mended(messages: Sequence[Message]) -> list[Message]:
    """With at most one system message at the start, and results in the order of their calls."""
    plain = [*_in_call_order(plain_messages([*map(_with_whole_calls, messages)]))]
    plain = [x | {"role": "system"} if x["role"] == "developer" else x for x in plain]
    leading = [*itertools.takewhile(lambda message: message["role"] == "system", plain)]
    if not leading:
        return plain
    content = joined(message["content"] for message in leading)
    content = _STAMP.sub("", content) if isinstance(content, str) else content
    return [leading[0] | {"content": content}, *plain[len(leading) :]]


def without_later_systems(messages: list[Message]) -> list[Message]:
    """They become the user's words, within the user's turn where there is one next to them."""
    turns, joins = [[messages[0]]], False
    for message in messages[1:]:
        system = message["role"] == "system"
        message = message | {"role": "user"} if system else message
        if (system or joins) and message["role"] == turns[-1][0]["role"] == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
        joins = system
    return [turn[0] | {"content": joined(x["content"] for x in turn)} for turn in turns]


def forced(name: str | None, functions: Collection[str]) -> str | dict[str, Any]:
    """The `tool_choice` that forces a call: of that tool, or with None, of any."""
    if not functions if name is None else name not in functions:
        asked = "a tool" if name is None else f"{name!r:.80}"
        raise Refusal(
            400,
            f"tool_choice forces {asked}, but the request has no such tool that its client runs. "
            "Ferrule has no hosted tools, such as web search.",
            "tool_choice",
        )
    return "required" if name is None else {"type": "function", "function": {"name": name}}


def _in_call_order(messages: list[Message]) -> Iterator[Message]:
    """A template that shows no ids pairs results with calls by their places."""
    places: dict[object, int] = {}
    for results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if results:
            yield from sorted(run, key=lambda x: places.get(x.get("tool_call_id"), math.inf))
            continue
        for message in run:
            if calls := message.get("tool_calls"):
                places = {call["id"]: place for place, call in enumerate(calls)}
                places = places if len(places) == len(calls) else {}  # Ids that repeat say nothing.
            yield message


def _with_whole_calls(message: Message) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": [*map(_whole, calls)]} if isinstance(calls, list) else message


def _whole(call: Any) -> Any:
    """A streamed call that was cut short or malformed comes back with every later turn."""
    with contextlib.suppress(TypeError, KeyError):  # These are refused by name, as a huge one is.
        text = call["function"]["arguments"]
        try:
            if isinstance(text, str) and len(text) <= MAX_ARGUMENTS:
                json_object(text, "arguments", MAX_ARGUMENTS)
        except InputError:
            return call | {"function": call["function"] | {"arguments": {}}}
    return call
