"""One prompt on its way to a result."""

from __future__ import annotations

from ferrule.engine.options import GenerationOptions
from ferrule.engine.results import FinishReason, Result, Stats
from ferrule.engine.runner import Tokens
from ferrule.engine.sampler import Sampler
from ferrule.ir import Array
from ferrule.text import TextStream, Tokenizer


class Request:
    def __init__(
        self,
        prompt: list[int],
        options: GenerationOptions,
        tokenizer: Tokenizer | None,
        context: int,
    ) -> None:
        self.sequence = Tokens(prompt)
        self.pieces: list[str] = []
        self._prompt_tokens = len(prompt)
        self._limit = min(
            context, len(prompt) + (context if options.max_tokens is None else options.max_tokens)
        )
        self.finish_reason: FinishReason | None = "length" if len(prompt) >= self._limit else None
        self.sampler = Sampler(options)
        self._stream = TextStream(tokenizer, options.stop or ()) if tokenizer else None
        self._end_tokens = tokenizer.end_tokens if tokenizer and not options.ignore_eos else ()
        self.prompt_seconds = self.decode_seconds = 0.0

    @property
    def pending(self) -> int:
        """How many of its tokens are not in the cache yet."""
        return len(self.sequence.ids) - self.sequence.cached

    @property
    def decoding(self) -> bool:
        return len(self.sequence.ids) > self._prompt_tokens

    def advance(self, logits: Array, candidates: Array | None) -> None:
        """`logits` are those of `candidates`, or with None, of every token."""
        ids = self.sequence.ids
        if candidates is None:
            token = self.sampler.pick(logits, ids)
        else:
            token = self.sampler.pick_among(candidates, logits, ids)
        if token in self._end_tokens:
            return self._finish("stop")
        ids.append(token)
        if self._stream and (text := self._stream.push(token)):
            self.pieces.append(text)
        if self._stream and self._stream.stopped:
            self._finish("stop")
        elif len(ids) >= self._limit:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self._stream:
            self.pieces.append(self._stream.flush())

    def result(self) -> Result:
        assert self.finish_reason
        stats = Stats(self._prompt_tokens, self.prompt_seconds, self.decode_seconds)
        tokens = self.sequence.ids[self._prompt_tokens :]
        return Result("".join(self.pieces), tokens, self.finish_reason, stats)
