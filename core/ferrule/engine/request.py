"""One prompt on its way to a result."""

from __future__ import annotations

from collections import deque

import numpy as np

from ferrule.engine.conditions import Conditions
from ferrule.engine.drafting.drafter import Draft
from ferrule.engine.logprobs import Logprob, logprob
from ferrule.engine.options import GenerationOptions
from ferrule.engine.pictured import with_pictures
from ferrule.engine.results import FinishReason, Piece, Result, Stats
from ferrule.engine.sampler import Odds, Sampler
from ferrule.engine.seat import Seat
from ferrule.ir import Array
from ferrule.text import Delta, Reply

_MOST_UNREAD = 16
"""How many pieces a stream may get ahead of its reader, in the steps that others take."""


class Request:
    """Its caller reads `cuts`, `done` and `error`, takes each `piece`, and may set `cancelled` at
    any time. The rest belongs to whoever takes a step, who only ever adds to what a piece reads."""

    def __init__(
        self,
        prompt: list[int],
        options: GenerationOptions,
        reply: Reply | None,
        context: int,
        conditions: Conditions,
    ) -> None:
        self.ids = prompt
        self.conditions = conditions
        self.sampler = Sampler(options)
        self.caller: object = None
        self.streams = self.done = self.cancelled = False
        self.cuts: deque[tuple[int, int]] = deque()
        """Where each unread piece of a stream ends: after so many deltas, and so many tokens."""
        self.error: Exception | None = None
        self.seat: Seat | None = None
        self.frugal = False
        """Memory has run out under it, so it does without drafts and checkpoints."""
        self.restarted = False
        self.recalls = True
        """Whether it may start from the prefix cache."""
        self.torn = False
        """While a token is only partly taken."""
        self._options = options
        self._reply = reply
        self._prompt_tokens = len(prompt)
        self._limit = min(
            context, len(prompt) + (context if options.max_tokens is None else options.max_tokens)
        )
        self._deltas: list[Delta] = []
        self._cut = 0
        self._shown = 0, len(prompt)
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self.cached_tokens: int | None = None
        self._seconds = [0.0, 0.0]
        self._drafted = self._accepted = 0
        self._finish_reason: FinishReason | None = None
        self._pass_picture()
        if not self.remaining and self.reusable == len(prompt) - 1:
            self._finish("length")
            self.done = True

    @property
    def over(self) -> bool:
        return bool(self._finish_reason or self.cancelled or self.error)

    @property
    def ready(self) -> bool:
        """Whether its caller has something to take: a piece, or an error."""
        return bool(self.cuts or self.done or self.error)

    @property
    def paused(self) -> bool:
        return len(self.cuts) >= _MOST_UNREAD

    @property
    def remaining(self) -> int:
        """The most tokens that it may still generate."""
        return self._limit - len(self.ids)

    @property
    def pending(self) -> int:
        """How many of its tokens are not in the cache yet."""
        return len(self.ids) - (self.seat.sequence.cached if self.seat else 0)

    @property
    def reusable(self) -> int:
        """How many of its tokens, from the first, need no logits."""
        scored = len(self._prompt_logprobs)
        if self._options.prompt_logprobs is not None and scored < self._prompt_tokens - 1:
            return scored
        return len(self.ids) - 1

    @property
    def decoding(self) -> bool:
        """Whether it has nothing to read but what its last step gave."""
        return bool(self.seat and self.seat.replying)

    def cancel(self) -> None:
        self.cancelled = True

    def sit(self, seat: Seat) -> None:
        self.seat = seat
        if self.cached_tokens is None:
            self.cached_tokens = seat.sequence.cached

    def takes_candidates(self, drafts: bool) -> bool:
        """Whether the best few logits of each row will do. A draft may pass into a grammar."""
        options, reply = self._options, self._reply
        if options.logprobs is not None or self.reusable < len(self.ids) - 1:
            return False
        free = not reply or not (options.constrains if drafts else reply.restricts)
        return free and self.sampler.takes_candidates

    def advance(self, logits: Array, candidates: Array | None, draft: Draft) -> int:
        """Takes a step's rows, of `candidates` or with None of every token, for as long as the
        draft holds. Gives how many of its tokens did. As nothing here ever sees a token that is
        then rejected, nothing has to be rolled back."""
        first, accepted = 0, 0
        while first < len(logits) and (scored := self.reusable) < len(self.ids) - 1:
            top = self._options.prompt_logprobs or 0
            self._prompt_logprobs.append(logprob(logits[first], self.ids[scored + 1], top))
            first += 1 + self._pass_picture()
        if not self.remaining and self.reusable == len(self.ids) - 1:
            self._finish("length")
        self._drafted += len(draft.tokens)
        for row in range(first, 0 if self._finish_reason else len(logits)):
            guess = draft.tokens[accepted] if accepted < len(draft.tokens) else None
            odds = draft.odds[accepted] if accepted < len(draft.odds) else None
            if not self._take(
                logits[row], None if candidates is None else candidates[row], guess, odds
            ):
                break
            accepted += 1
            if self._finish_reason:
                break
        self._accepted += accepted
        return accepted

    def spend(self, seconds: float, decoding: bool) -> None:
        """Ends a step."""
        self._seconds[decoding] += seconds
        if self.streams and self._cut < len(self._deltas) and not self.over:
            self.cuts.append((len(self._deltas), len(self.ids)))
            self._cut = len(self._deltas)

    def deliver(self) -> None:
        """Once it is over, and no step will touch it again."""
        self.done = bool(self._finish_reason and not self.error)

    def piece(self) -> Piece:
        """Up to the next cut, or if there is none and it is `done`, to the end."""
        result = None if self.cuts else self.result()
        end = self.cuts.popleft() if result is None else (len(self._deltas), len(self.ids))
        (delta, token), self._shown, skip = self._shown, end, self._prompt_tokens
        text, reasoning, calls = _joined(self._deltas[delta : end[0]])
        logprobs = self._logprobs[token - skip : end[1] - skip]
        return Piece(text, result, reasoning, [*calls], self.ids[token : end[1]], logprobs)

    def _pass_picture(self) -> int:
        """A picture's rows are given, so they are certain. Says how many came next to be scored."""
        scored, pictures = self._prompt_logprobs, self.conditions.pictures
        before = len(scored)
        while self._options.prompt_logprobs is not None and pictures.has(len(scored) + 1):
            scored.append(Logprob(self.ids[len(scored) + 1], 0.0, {}))
        return len(scored) - before

    def _take(
        self, logits: Array, candidates: Array | None, guess: int | None, odds: Odds | None
    ) -> bool:
        """Samples a token. Says whether it is the guess."""
        reply, top = self._reply, self._options.logprobs
        raw = None if top is None else logits.copy()
        if reply and reply.restricts and (allowed := reply.allowed()) is not None:
            logits[~allowed] = -np.inf
        if odds is not None and guess is not None:
            token = self.sampler.judge(logits, self.ids, candidates, guess, odds)
        elif candidates is None:
            token = self.sampler.pick(logits, self.ids)
        else:
            token = self.sampler.pick_among(candidates, logits, self.ids)
        self.torn = True
        if reply and (delta := reply.push(token)):
            self._deltas.append(delta)
        if reply and reply.ended:
            self._finish("stop")
        else:
            self.ids.append(token)
            if raw is not None:
                self._logprobs.append(logprob(raw, token, top or 0))
            if reply and reply.stopped:
                self._finish("stop")
            elif not self.remaining:
                self._finish("length")
        assert self.seat
        self.seat.replying, self.torn = True, False
        return token == guess

    def _finish(self, reason: FinishReason) -> None:
        if self._reply:
            self._deltas.append(self._reply.flush())
        calls = reason == "stop" and self._reply and self._reply.tool_calls
        self._finish_reason = "tool_calls" if calls else reason

    def result(self) -> Result:
        assert self._finish_reason
        count, (prompt, decode) = self._prompt_tokens, self._seconds
        stats = Stats(count, prompt, decode, self.cached_tokens or 0, self._drafted, self._accepted)
        text, reasoning, _ = _joined(self._deltas)
        calls = self._reply.tool_calls if self._reply else []
        return Result(
            text,
            self.ids[count:],
            self._finish_reason,
            stats,
            reasoning,
            calls,
            self._logprobs,
            with_pictures(self.ids[:count], self.conditions.pictures),
            self._prompt_logprobs,
        )


def _joined(deltas: list[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        tuple(call for delta in deltas for call in delta.tool_calls),
    )
