"""The outline of a reply: where its reasoning, its answer and its calls begin and end."""

import re
from typing import Literal

from ferrule.text.formats import HARMONY, Thinking
from ferrule.text.parsing.calls import CallReader
from ferrule.text.parsing.parts import Parts
from ferrule.text.parsing.scanner import Reading, Scanner

Opening = Literal["fresh", "open", "closed"]
"""Where the prompt left the reasoning."""

_HEADER_STARTS = ("<|channel|>", " to=", "<|start|>", "<|constrain|>", "<|message|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Parser:
    """With `exact`, a grammar governs the reply. The answer is then passed on untouched."""

    def __init__(
        self,
        scanner: Scanner,
        parts: Parts,
        thinking: Thinking | None,
        opening: Opening,
        calls: CallReader | None = None,
        exact: bool = False,
    ) -> None:
        self.scanner, self.parts, self.calls = scanner, parts, calls
        self.reasoning = False
        self._thinking, self._exact = thinking, exact
        self._reading = self._messages(opening) if thinking is HARMONY else self._reply(opening)
        next(self._reading, None)

    def feed(self, text: str) -> None:
        self.scanner.feed(text)
        next(self._reading, None)

    def close(self, text: str) -> None:
        self.scanner.closed = True
        self.feed(text)
        self.parts.close()

    def _reply(self, opening: Opening) -> Reading[None]:
        scanner, thinking = self.scanner, self._thinking
        if opening == "open":
            yield from self._thought()
        if self._exact:
            if thinking and opening == "fresh" and (yield from scanner.accept(thinking.open)):
                yield from self._thought()
            return (yield from self._exact_answer())
        # Once the answer has begun, a tag is only something that the answer talks about.
        blanks = yield from scanner.blanks()
        while thinking and (yield from scanner.accept(thinking.open)):
            yield from self._thought()
            yield from scanner.blanks()
            opening = "closed"
        if opening == "fresh":
            self.parts.text(blanks)
        if self.calls:
            yield from self._calls_in_text(self.calls)
        yield from scanner.until((), self.parts.text)

    def _thought(self) -> Reading[None]:
        assert self._thinking
        scanner, close = self.scanner, self._thinking.close
        self.reasoning = True
        self.parts.begin_reasoning()
        yield from scanner.blanks()
        yield from scanner.until((close,), self.parts.reasoning)
        yield from scanner.accept(close)
        self.reasoning = False
        if self._exact:
            yield from scanner.accept(self._thinking.gap)

    def _exact_answer(self) -> Reading[None]:
        scanner, calls = self.scanner, self.calls
        while calls and (yield from scanner.sees(calls.form.trigger or "{")):
            if not (yield from calls.read()):
                break
            yield from scanner.finish(calls.form.between)
            if scanner.closed:
                yield from scanner.finish(calls.form.trigger)
        yield from scanner.until((), self.parts.text)

    def _calls_in_text(self, calls: CallReader) -> Reading[None]:
        scanner, trigger = self.scanner, calls.form.trigger
        while (
            yield from scanner.until((trigger,), self.parts.text) if trigger else scanner.sees("{")
        ):
            if (yield from calls.read()):
                yield from scanner.skip(calls.form.between)
                yield from scanner.blanks()
                if not (yield from scanner.sees(trigger or "{")) and scanner.unread:
                    self.parts.resume_text()
            elif not trigger:
                return

    def _messages(self, opening: Opening) -> Reading[None]:
        """gpt-oss replies in several messages, each with a header that says what it is."""
        scanner, parts = self.scanner, self.parts
        if opening == "open":
            yield from self._thought()
        while (yield from self._at_header()):
            yield from scanner.accept(HARMONY.gap)
            scanner.record()
            yield from scanner.until(("<|message|>",), lambda _: None)
            whole = yield from scanner.accept("<|message|>")
            header = scanner.recorded()
            if recipient := _RECIPIENT.search(header):
                if not (whole and self.calls):
                    parts.text(header)
                elif (yield from self.calls.read_message(recipient[1])):
                    yield from scanner.blanks()
            scanner.record(False)
            if not recipient and "<|channel|>analysis" in header:
                yield from self._thought()
                continue
            if not recipient and whole:
                parts.resume_text()
            if self._exact:
                break
            yield from scanner.until((HARMONY.close,), parts.text)
            yield from scanner.accept(HARMONY.close)
        yield from scanner.until((), parts.text)

    def _at_header(self) -> Reading[bool]:
        for start in _HEADER_STARTS:
            if (yield from self.scanner.sees(start)):
                return True
        return False
