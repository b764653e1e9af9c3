"""Carries the markers that a caller's text quotes through a template, so that they stay text."""

import re
import secrets
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from ferrule.errors import InputError
from ferrule.text.tokenizer import Tokenizer, check_text


class Quoter:
    """Swaps quoted markers for stand-ins before rendering, and back once the prompt is split.

    A stand-in is a random key and a character's code, all in digits, so it comes through
    trimming, case changes and JSON unchanged, and no message can forge one.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._reserved = reserved = sorted(tokenizer.reserved)
        self._markers = tokenizer.reserved_pattern
        self._initials = {text[0] for text in reserved}
        self._longest = max(map(len, reserved), default=0)
        self._key = f"9{secrets.randbelow(10**24):024}"
        self._stand_in = re.compile(self._key + "([0-9]{7})")

    def hide(self, value: object, where: str) -> Any:
        """A copy of `value` in plain JSON types, with no marker in any of its strings."""
        if isinstance(value, str):
            check_text(value, where)
            return self._hide_tail(self._markers.sub(lambda found: self._swap(found[0]), value))
        if isinstance(value, Mapping):
            return {
                self.hide(str(key), where): self.hide(item, f"{where}[{key!r:.80}]")
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.hide(item, f"{where}[{index}]") for index, item in enumerate(value)]
        if value is None or isinstance(value, int | float):
            return value
        raise InputError(
            f"{where} is a {type(value).__name__}. A chat template takes only strings, numbers, "
            "lists and dicts."
        )

    def restore(self, text: str) -> str:
        return self._stand_in.sub(lambda found: chr(int(found[1])), text)

    def _hide_tail(self, text: str) -> str:
        """Hides a final half of a marker, which the next message could complete."""
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start] in self._initials and self._begins_marker(text[start:end]):
                return text[:start] + self._swap(text[start:end]) + text[end:]
        return text

    def _begins_marker(self, text: str) -> bool:
        after = bisect_right(self._reserved, text)
        return after < len(self._reserved) and self._reserved[after].startswith(text)

    def _swap(self, text: str) -> str:
        """Hides each character that could start a marker. The template may escape the rest."""
        return "".join(
            f"{self._key}{ord(letter):07}" if letter in self._initials else letter
            for letter in text
        )
