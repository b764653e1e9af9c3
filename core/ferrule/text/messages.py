"""Checks a conversation and puts it in the one form that every template reads."""

import reprlib
from collections.abc import Mapping
from typing import Any

from ferrule.errors import InputError

_EXAMPLE = '{"role": "user", "content": "Hi"}'


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """A copy of `messages` in which every content is one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f"messages must be a non-empty list such as [{_EXAMPLE}], not {reprlib.repr(messages)}."
        )
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dict such as {_EXAMPLE}, not {reprlib.repr(message)}.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role.replace("-", "_").isidentifier():
        raise InputError(
            f'{where} needs a one-word "role", such as "system", "user" or "assistant", '
            f"not {reprlib.repr(role)}."
        )
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        content = "".join(_text(part, where) for part in content)
    elif not isinstance(content, str):
        raise InputError(
            f'{where} needs a "content" that is a string or a list of text parts, '
            f"not {reprlib.repr(content)}."
        )
    # Templates test whether a field is there, so one that is None must not be.
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": content}


def _text(part: object, where: str) -> str:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
    if not isinstance(text, str):
        raise InputError(
            f"{where} has the part {reprlib.repr(part)}. "
            'Only parts such as {"type": "text", "text": "Hi"} are accepted.'
        )
    return text
