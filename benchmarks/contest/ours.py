"""Ferrule as a contestant."""

from __future__ import annotations

import random
import time

from ferrule import runtime

from .job import Job


class Ferrule:
    """Timed by the wall clock around all that `generate()` does, with its default sampling and
    detokenizing. At a depth, each request starts from the prefix cache."""

    def __init__(self, job: Job) -> None:
        self._model = runtime.load(
            job.model, "cpu", threads=job.threads, strict=True, kv_type=job.cache
        )
        self._random = random.Random(0)
        self.prefix: list[int] = []
        if job.depth:
            self.generate(prefix := self._ids(job.depth), 1)
            self.prefix = prefix
        for phase, tokens in job.tokens.items():  # The cache grows to its full size here.
            self.rate(phase, tokens)

    def generate(self, prompt: list[int], tokens: int) -> list[int]:
        """Continues the prefix, which is in the cache, and then `prompt`."""
        options = {"max_tokens": tokens, "ignore_eos": True, "seed": 0}
        result = self._model.generate(self.prefix + prompt, **options)
        assert result.stats.cached_tokens == len(self.prefix), "the depth is not whole pages"
        return result.tokens

    def rate(self, phase: str, tokens: int) -> float:
        prompt, wanted = (self._ids(tokens), 1) if phase == "prefill" else (self._ids(1), tokens)
        started = time.perf_counter()
        generated = self.generate(prompt, wanted)
        seconds = time.perf_counter() - started
        assert len(generated) == wanted, "the model's context is too short"
        return tokens / seconds

    def close(self) -> None:
        self._model.close()

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(self._model.info.vocabulary), k=count)
