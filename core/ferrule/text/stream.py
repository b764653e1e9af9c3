"""Turns generated tokens into text that is safe to show as it arrives."""

import codecs
from collections.abc import Iterable, Sequence

from ferrule.errors import InputError
from ferrule.text.tokenizer import Tokenizer, check_text


class TextStream:
    """The text of one reply. It holds back half a character and the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = ()) -> None:
        if not isinstance(stop, Iterable):
            raise InputError(f"stop must be a list of strings, not {type(stop).__name__}.")
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        for text in self._stops:
            check_text(text, "A stop string")
            if not text:
                raise InputError("A stop string is empty, so it would end every reply at once.")
        self._shown = tokenizer.shown
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """The text that `token` makes safe to show, which may be none."""
        if self.stopped:
            return ""
        text = self._decode(self._shown(token))
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """What is still held when the reply ends. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        matches = [text.index(stop) for stop in self._stops if stop in text]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        safe = len(text)
        for stop in self._stops:
            start = text.find(stop[0], 0, safe)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, safe)
            if start >= 0:
                safe = start
        self._held = text[safe:]
        return text[:safe]
