"""Carries a conversation's pictures to their places in a prompt.

A picture travels in its message's text as a ticket: a random key and a number, all in digits. So
whatever rearranges texts takes it along, and no message can forge one.
"""

import re
import secrets
from typing import Any, NamedTuple

from ferrule.errors import InputError
from ferrule.text.messages import Message

_KEY = f"8{secrets.randbelow(10**24):024}"
_TICKET = re.compile(_KEY + "([0-9]{7})")


class Shown(NamedTuple):
    source: Any
    name: str | None
    """What an error calls it, if not by its path."""


def ticket(number: int) -> str:
    return f"{_KEY}{number:07}"


def check_in(messages: list[Message]) -> list[Shown]:
    """Turns the content of each plain message into one text. Gives the tickets' pictures."""
    shown: list[Shown] = []
    for index, message in enumerate(messages):
        if isinstance(parts := message["content"], list):
            texts = []
            for at, part in enumerate(parts):
                if part["type"] == "text":
                    texts.append(part["text"])
                    continue
                source, name = part["image"], f"The picture in messages[{index}]['content'][{at}]"
                named = isinstance(source, str) and source[:5].lower() != "data:"
                texts.append(ticket(len(shown)))
                shown.append(
                    Shown(source, None if named or hasattr(source, "__fspath__") else name)
                )
            message["content"] = "".join(texts)
    return shown


def as_parts(messages: list[Message], always: bool) -> tuple[list[Message], list[int]]:
    """With typed parts for each text that has a ticket, or `always`. Also the tickets, in order."""
    typed: list[Message] = []
    numbers: list[int] = []
    for message in messages:
        pieces = _TICKET.split(text) if isinstance(text := message["content"], str) else []
        numbers += map(int, pieces[1::2])
        if len(pieces) > 1 or (always and pieces):
            parts = [
                {"type": "image"} if at % 2 else {"type": "text", "text": piece}
                for at, piece in enumerate(pieces)
                if piece or len(pieces) == 1
            ]
            message = message | {"content": parts}
        typed.append(message)
    return typed, numbers


def redeem(prompt: str, spelling: str, shown: list[Shown]) -> tuple[str, list[Shown]]:
    """Puts `spelling` in place of each ticket. Gives the pictures as the prompt has them."""
    pieces = _TICKET.split(prompt)
    numbers = [*map(int, pieces[1::2])]
    if set(numbers) != set(range(len(shown))):
        raise InputError(
            "The model's chat template leaves out a message that has a picture. Put the picture "
            "in a user's message."
        )
    return spelling.join(pieces[::2]), [shown[number] for number in numbers]
