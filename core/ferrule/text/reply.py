"""One reply, token by token: which tokens may come next, and what each one says."""

import codecs
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ferrule.text.budget import Budget
from ferrule.text.delta import Delta, ToolCall
from ferrule.text.grammar.guide import Guide
from ferrule.text.grammar.matcher import Mask
from ferrule.text.parsing.parser import Parser
from ferrule.text.stops import Stops

_NOTHING = Delta()


class Reply:
    """Made by `Replies.start`. This one is plain text, with nothing to parse or enforce."""

    def __init__(
        self, piece: Callable[[int], bytes], ends: Collection[int], stops: Sequence[str]
    ) -> None:
        self.ended = False
        """The last token was an end token, and is no part of the reply."""
        self.stopped = False
        """The reply is over without one: at a stop string, or with nothing more allowed."""
        self.restricts = False
        """Whether `allowed` would now give a mask."""
        self.tool_calls: list[ToolCall] = []
        """The calls that are complete."""
        self._piece, self._ends = piece, ends
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = Stops(stops) if stops else None

    def allowed(self) -> Mask | None:
        """The tokens that may come next, or None for any. It raises if a grammar is stuck."""
        return None

    def push(self, token: int) -> Delta:
        """What `token` makes safe to show. Half a character or a stop string is held back."""
        if self.ended or self.stopped:
            return _NOTHING
        if token in self._ends:
            self.ended = True
            return _NOTHING
        return self._advance(token, self._decoder.decode(self._piece(token)))

    def flush(self) -> Delta:
        """What is still held when the reply ends. An unfinished character becomes U+FFFD."""
        return self._finish(self._decoder.decode(b"", final=True))

    def _advance(self, token: int, text: str) -> Delta:
        return self._plain(text)

    def _finish(self, text: str) -> Delta:
        if not self._stops:
            return Delta(text)
        if self._stops.found:
            return _NOTHING
        text = self._stops.release(text) + self._stops.held
        self._stops.held = ""
        return Delta(text)

    def _plain(self, text: str) -> Delta:
        if self._stops:
            text = self._stops.release(text)
            self.stopped = self._stops.found
        return Delta(text)


class ShapedReply(Reply):
    """A reply that is parsed, or whose tokens are restricted."""

    def __init__(
        self,
        piece: Callable[[int], bytes],
        ends: Collection[int],
        stops: Sequence[str],
        vocabulary: int,
        parser: Parser,
        *,
        raw: bool,
        budget: Budget | None,
        guide: Guide | None,
        banned: int | None = None,
        guide_call: Callable[[str], Guide | None] | None = None,
    ) -> None:
        """With `raw`, the parser only finds the reasoning, and all of the text is passed on.

        `guide_call` gives the guide for a call that starts with some text, if it can go on.
        """
        super().__init__(piece, ends, stops)
        self.tool_calls = parser.parts.calls
        self._vocabulary, self._parser, self._raw = vocabulary, parser, raw
        self._budget, self._guide, self._guide_call = budget, guide, guide_call
        self._banned = banned
        self._mask: Mask | None = None
        self._prepare()

    def allowed(self) -> Mask | None:
        if self._mask is None and self.restricts:
            if self._budget and self._budget.forced:
                self._mask = np.zeros(self._vocabulary, np.bool_)
                self._mask[self._budget.forced[0]] = True
            elif self._guide:
                self._mask = self._guide.allowed()
            else:
                self._mask = np.ones(self._vocabulary, np.bool_)
                self._mask[self._banned] = False
        return self._mask

    def _advance(self, token: int, text: str) -> Delta:
        parser, budget, guide = self._parser, self._budget, self._guide
        if budget and budget.forced:
            budget.forced.popleft()
            if guide and not budget.forced:
                guide.end_reasoning()
        else:
            if budget and parser.reasoning:
                budget.spend()
            if guide:
                guide.consume([token])
        parser.feed(text)
        delta = parser.parts.take()
        if self._raw:
            delta = self._plain(text)
        self.stopped |= parser.parts.stopped
        if budget or self.restricts or self._guide_call:
            self._prepare()
        return delta

    def _prepare(self) -> None:
        parser, budget, calls = self._parser, self._budget, self._parser.calls
        if budget and parser.reasoning and not budget.forced:
            budget.check(mid_character=bool(self._decoder.getstate()[0]))
        if self._guide_call and calls and calls.active and not (self._guide or calls.refused):
            self._guide = self._guide_call(parser.scanner.recorded() + parser.scanner.unread)
            calls.refused = self._guide is None
        if guide := self._guide:
            if parser.reasoning or parser.parts.call:
                guide.settle("reasoning" if parser.reasoning else "calls")
            if not self._ends and guide.exhausted:
                self.stopped = True
        self._mask = None
        self.restricts = bool(guide or self._banned is not None or (budget and budget.forced))

    def _finish(self, text: str) -> Delta:
        if self._raw:
            return super()._finish(text)
        self._parser.close(text)
        return self._parser.parts.take()
