"""Reads a text that is still arriving.

A reader is a generator that yields whenever it needs more text. It decides nothing on the
strength of text that is missing, so where the chunks were cut cannot change what it finds.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

BLANKS = " \t\r\n"
_BLANKS = re.compile(f"[{BLANKS}]*")


class Malformed(Exception):
    """The text is not what the reader expects, or ends too soon."""


class Scanner:
    def __init__(self) -> None:
        self.closed = False
        self._text = ""
        self._at = self._mark = 0
        self._kept: list[str] | None = None

    def feed(self, text: str) -> None:
        if self._kept is not None:
            self._kept.append(self._text[self._mark : self._at])
        self._text = self._text[self._at :] + text
        self._at = self._mark = 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def record(self, on: bool = True) -> None:
        self._kept, self._mark = [] if on else None, self._at

    def recorded(self) -> str:
        """All that was read since `record`."""
        return "".join(self._kept or ()) + self._text[self._mark : self._at]

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.closed:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Reading[str]:
        if not (letter := (yield from self.peek())):
            raise Malformed
        self._at += 1
        return letter

    def sees(self, literal: str) -> Reading[bool]:
        while not self._text.startswith(literal, self._at):
            if self.closed or not literal.startswith(self.unread):
                return False
            yield
        return True

    def accept(self, literal: str) -> Reading[bool]:
        if seen := (yield from self.sees(literal)):
            self._at += len(literal)
        return seen

    def skip(self, form: str) -> Reading[bool]:
        """Accepts `form` behind any blanks, whichever blanks it has around it itself."""
        yield from self.blanks()
        return (yield from self.accept(form.strip()))

    def expect(self, form: str) -> Reading[None]:
        if not (yield from self.skip(form)):
            raise Malformed

    def finish(self, form: str) -> Reading[bool]:
        """Like `skip`, for a form that means nothing more, so that the text may end within it."""
        if (yield from self.skip(form)):
            return True
        if cut := self.closed and form.strip().startswith(self.unread):
            self._at = len(self._text)
        return cut

    def blanks(self) -> Reading[str]:
        return (yield from self.word(_BLANKS))

    def word(self, letters: re.Pattern[str]) -> Reading[str]:
        parts: list[str] = []
        yield from self.span(letters, parts.append)
        return "".join(parts)

    def span(self, letters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Passes on all that `letters`, a starred class of characters, matches."""
        while True:
            if (found := letters.match(self._text, self._at)) and found[0]:
                self._at = found.end()
                sink(found[0])
            if self._at < len(self._text) or self.closed:
                return
            yield

    def until(self, ends: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes on all before the first of `ends`. Gives that one, unread, or none at the end."""
        whole, begun = _patterns(ends)
        while True:
            text, start = self._text, self._at
            found = (whole if self.closed else begun).search(text, start)
            self._at = found.start() if found else len(text)
            if self._at > start:
                sink(text[start : self._at])
            if found and found[1]:
                return found[1]
            if self.closed:
                return ""
            yield

    def through(self, ends: tuple[str, ...], sink: Sink) -> Reading[None]:
        """Like `until`, but one of `ends` must come, and is read."""
        if not (end := (yield from self.until(ends, sink))):
            raise Malformed
        self._at += len(end)


@cache
def _patterns(ends: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    whole = f"({'|'.join(map(re.escape, ends)) or '(?!)'})"
    starts = [re.escape(end[:size]) for end in ends for size in range(1, len(end))]
    return re.compile(whole), re.compile(rf"{whole}|(?:{'|'.join(starts) or '(?!)'})\Z")
