"""Reads the lines of the data, and checks all that can be checked without a model."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ferrule.errors import InputError, located
from ferrule.text.documents import MAX_DEPTH, json_copy
from ferrule.text.messages import plain_messages
from ferrule.text.tokenizer import check_text
from ferrule.text.tools import plain_tools

MAX_LINE = 1 << 24
MAX_CONVERSATION = 1 << 21
"""Both in characters."""
MAX_MESSAGES = 1024

_FORMS = '{"messages": [...]}, {"prompt": "...", "response": "..."} or {"text": "..."}'
_ROLES = "system", "developer", "user", "assistant", "tool"
_FIELDS = "role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name", "weight"
_KEYS = "messages", "prompt", "response", "completion", "text", "tools", "template_variables"
_UNWEIGHTED = "Every line counts the same: keep the lines to learn from, and remove the key"
_MEANINGFUL = {
    **dict.fromkeys(("reward", "score", "weight", "label", "chosen", "rejected"), _UNWEIGHTED),
    **dict.fromkeys(("labels", "loss_mask", "mask"), 'Give a turn to leave out "weight": 0'),
    **dict.fromkeys(
        ("system", "instruction", "input", "output", "context", "history", "reasoning"),
        'Put it in "messages"',
    ),
    **dict.fromkeys(("image", "images", "audio"), "Only text is trained on"),
    "functions": 'Call it "tools"',
    "chat_template_kwargs": 'Call it "template_variables"',
}
"""The keys by which other trainers would learn something else, each with its cure."""


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    variables: dict[str, Any]
    """For the template, with the tools."""
    pair: bool = False
    """Whether it was given as a prompt and a response, which need no template."""


class Record(NamedTuple):
    where: str
    content: str | Conversation


def read_records(data: Path | Iterable[object]) -> list[Record]:
    items = _lines(data) if isinstance(data, Path) else _items(data)
    records: list[Record] = []
    unused: dict[str, None] = {}
    for where, item in items:
        with located(where):
            if not isinstance(item, Mapping):
                raise InputError(f"Expected {_FORMS}, not {item!r:.60}.")
            # Tables that are exported as JSON have null wherever a row lacks a column.
            present = {key: value for key, value in item.items() if value is not None}
            records.append(Record(where, _content(present)))
            unused |= {f"{key!r:.40}": None for key in present if key not in _KEYS}
    if not records:
        name = data if isinstance(data, Path) else "data"
        raise InputError(f"{name} has no examples. Each is one of {_FORMS}.")
    if unused:
        names = ", ".join([*unused][:10]) + (" and others" if len(unused) > 10 else "")
        warnings.warn(f"These keys of the data are not trained on: {names}.", stacklevel=4)
    return records


def _items(data: Iterable[object]) -> Iterator[tuple[str, object]]:
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(f"data must be a JSONL file or a list of dicts, not {data!r:.60}.")
    return ((f"data[{index}]", item) for index, item in enumerate(data))


def _lines(path: Path) -> Iterator[tuple[str, object]]:
    try:
        # A bad byte is carried as far as its line, whose number is then known.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                where = f"{path}, line {number}"
                with located(where):
                    if len(line := line.removesuffix("\n")) > MAX_LINE:
                        raise InputError(f"It has over {MAX_LINE:,} characters. Split it.")
                    # Files that were joined have a byte-order mark where each began.
                    if (line := line.removeprefix("\ufeff")).strip():
                        yield where, _parsed(line)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _parsed(line: str) -> object:
    if line.strip() == "[" or line.lstrip().startswith("[{"):
        raise InputError(
            "It starts a JSON array, and each line must hold one object. `jq -c '.[]'` converts it."
        )
    try:
        line.encode()
        return json.loads(line, object_pairs_hook=_unrepeated)
    except UnicodeEncodeError:
        raise InputError("It is not UTF-8 text. Save the file as UTF-8.") from None
    except RecursionError:
        raise InputError(f"It is nested more than {MAX_DEPTH} levels deep.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"It is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Each line must hold one whole object."
        ) from None
    except InputError:
        raise
    except ValueError:
        raise InputError("It has a number that is too large for JSON.") from None


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"It has the key {key!r:.40} twice. Remove one.")
        found[key] = value
    return found


def _content(item: dict[str, Any]) -> str | Conversation:
    forms = [key for key in ("messages", "text", "response", "completion") if key in item]
    prompted = "prompt" in item and not _repeats_prompt(item)
    if not forms or prompted != (forms[-1] in ("response", "completion")):
        raise InputError(f"Expected {_FORMS}, and its keys are {list(item)!r:.120}.")
    if len(forms) > 1:
        raise InputError(f'It has both "{forms[0]}" and "{forms[1]}". Keep one.')
    for key in filter(partial(_has, item), _MEANINGFUL):
        raise InputError(f'"{key}" is not supported. {_MEANINGFUL[key]}.')
    (form,) = forms
    if form == "text":
        for key in filter(partial(_has, item), ("tools", "template_variables")):
            raise InputError(f'"{key}" needs the chat template, which "text" does not go through.')
        return _words(item, form, MAX_LINE)
    variables = _variables(item)
    if form == "messages":
        return Conversation(_messages(item[form]), variables)
    if isinstance(item["prompt"], list) and isinstance(item[form], list):
        raise InputError(f'"prompt" and "{form}" are lists. Join them as "messages".')
    pair = [
        {"role": role, "content": _words(item, key, MAX_CONVERSATION)}
        for role, key in (("user", "prompt"), ("assistant", form))
    ]
    return Conversation(pair, variables, pair=True)


def _has(item: dict[str, Any], key: str) -> bool:
    """An empty column says nothing."""
    value = item.get(key, "")
    return not isinstance(value, str | list | dict) or len(value) > 0


def _repeats_prompt(item: dict[str, Any]) -> bool:
    """Chat data sets often have their first message in a column of its own too."""
    messages = item["messages"] if isinstance(item.get("messages"), list | tuple) else ()
    return any(isinstance(m, Mapping) and m.get("content") == item["prompt"] for m in messages)


def _words(item: dict[str, Any], key: str, limit: int) -> str:
    check_text(text := item[key], f'"{key}"')
    if not text.strip():
        raise InputError(f'"{key}" is empty. Fill it in, or remove the line.')
    if len(text) > limit:
        raise InputError(f'"{key}" has over {limit:,} characters. Split it.')
    return str(text)


def _variables(item: dict[str, Any]) -> dict[str, Any]:
    variables = json_copy(item.get("template_variables", {}), '"template_variables"')
    if not isinstance(variables, dict):
        raise InputError(f'"template_variables" must be an object, not {variables!r:.60}.')
    for name in sorted(variables.keys() & {"messages", "tools", "add_generation_prompt"}):
        raise InputError(f'"template_variables" cannot have the name "{name}".')
    tools = plain_tools(item["tools"]) if "tools" in item else []
    return variables | {"tools": tools or None}


def _messages(given: object) -> list[dict[str, Any]]:
    if isinstance(given, list | tuple) and len(given) > MAX_MESSAGES:
        raise InputError(f"It has {len(given):,} messages, and the limit is {MAX_MESSAGES:,}.")
    messages = plain_messages(json_copy(given, '"messages"', MAX_CONVERSATION))
    for index, message in enumerate(messages):
        _check_message(message, f"messages[{index}]")
    if messages[-1]["role"] != "assistant":
        raise InputError(
            f"Its last message is the {messages[-1]['role']}'s, from which nothing is learned. "
            "Add the assistant's answer, or remove that message."
        )
    if not any(map(is_learned, messages[1:])):
        raise InputError('It has no answer to learn: one that follows a message, of "weight" 1.')
    return messages


def _check_message(message: dict[str, Any], where: str) -> None:
    role = message["role"]
    if role not in _ROLES:
        raise InputError(f"{where} has the role {role!r:.40}. Use one of {', '.join(_ROLES)}.")
    if not isinstance(message["content"], str):
        raise InputError(f'{where} has a picture. Only parts of the type "text" can be learned.')
    for key, value in message.items():
        if key not in _FIELDS and value not in ("", [], {}):
            raise InputError(f"{where} has {key!r:.40}. A message may have {', '.join(_FIELDS)}.")
    if message.get("weight", 0) not in ((0, 1) if role == "assistant" else (0,)):
        raise InputError(
            f'{where} has the "weight" {message["weight"]!r:.40}. An assistant\'s turn may have 0, '
            "which leaves it out of the loss, or 1."
        )
    said = message["content"].strip() or message.get("tool_calls")
    if is_learned(message) and not (said or str(message.get("reasoning_content") or "").strip()):
        raise InputError(f'{where} is empty. Fill it in, or give it "weight": 0.')


def is_learned(message: Mapping[str, Any]) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))
