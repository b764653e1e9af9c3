"""Checks a conversation and puts it in the one form that every template reads."""

import reprlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ferrule.errors import InputError
from ferrule.text.delta import ToolCall
from ferrule.text.documents import json_object
from ferrule.text.tools import MAX_ARGUMENTS, short_id

Message = dict[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hi"}'
_CALL = '{"id": "a1", "function": {"name": "add", "arguments": {"x": 1}}}'
_PICTURE = '{"type": "image", "image": "photo.jpg"}'


def plain_messages(messages: object) -> list[Message]:
    """A copy of `messages` in which every call is a dict, and every content one string, or if it
    has a picture, a list of parts of the types "text" and "image". No picture is opened."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            f"messages must be a non-empty list such as [{_EXAMPLE}], not {reprlib.repr(messages)}."
        )
    plain = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    _pair_results(plain)
    return plain


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dict such as {_EXAMPLE}, not {reprlib.repr(message)}.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or not role.replace("-", "_").isidentifier():
        raise InputError(
            f'{where} needs a one-word "role", such as "system", "user" or "assistant", '
            f"not {reprlib.repr(role)}."
        )
    calls = _calls(message.get("tool_calls"), f"{where}['tool_calls']")
    for field in ("reasoning_content", "tool_call_id"):
        if not isinstance(message.get(field), str | None):
            raise InputError(f'{where} has a "{field}" that is not a string.')
    if content is None and (calls or message.get("reasoning_content")):
        content = ""
    elif isinstance(content, list | tuple):
        content = [_part(part, where) for part in content]
        if all(part["type"] == "text" for part in content):
            content = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise InputError(
            f'{where} needs a "content" that is a string or a list of parts, '
            f"not {reprlib.repr(content)}."
        )
    # Templates test whether a field is there, so one that is None must not be.
    present = {key: value for key, value in message.items() if value is not None}
    present.pop("tool_calls", None)
    return present | {"content": content} | ({"tool_calls": calls} if calls else {})


def _calls(calls: object, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list | tuple | None):
        raise InputError(f"{where} must be a list such as [{_CALL}], not {reprlib.repr(calls)}.")
    return [_call(call, f"{where}[{index}]") for index, call in enumerate(calls or ())]


def _call(given: object, where: str) -> dict[str, Any]:
    """OpenAI's form, but with the arguments parsed: templates iterate over them."""
    call: Any = vars(given) if isinstance(given, ToolCall) else given
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} must be a call such as {_CALL}, not {reprlib.repr(given)}.")
    text = function.get("arguments")
    arguments = json_object(
        {} if text in (None, "") else text, f"{where}'s arguments", MAX_ARGUMENTS
    )
    return {
        "id": str(call.get("id") or short_id(where.encode())),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _pair_results(messages: list[Message]) -> None:
    """Gives each result its call's id and name, since templates use one or the other."""
    unanswered = OrderedDict[str, str]()  # A dict seeks its first key past all that were removed.
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = OrderedDict((call["id"], call["function"]["name"]) for call in calls)
        elif message["role"] == "tool" and unanswered:
            call_id = message.setdefault("tool_call_id", next(iter(unanswered)))
            if call_id in unanswered:
                message.setdefault("name", unanswered.pop(call_id))


def _part(part: object, where: str) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "image": source} if source is not None:
            return {"type": "image", "image": source}
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            if url[:5].lower() == "data:":
                return {"type": "image", "image": url}
            raise InputError(
                f"{where} has an image_url that is no data URL, and Ferrule fetches none. For a "
                f"file, write {_PICTURE}."
            )
    raise InputError(
        f"{where} has the part {reprlib.repr(part)}. "
        f'Only parts such as {{"type": "text", "text": "Hi"}} and {_PICTURE} are accepted.'
    )
