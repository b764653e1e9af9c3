"""Perplexity and KL divergence by llama.cpp's method, so that the figures can be compared.

The text is cut into chunks as long as the context. Each starts with an empty cache, and only its
second half is scored, so every scored token has at least half a context behind it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.engine.model import Model
from ferrule.errors import InputError
from ferrule.ir import Array

MIN_CONTEXT = 5
"""The shortest chunk with two scored tokens, which an uncertainty needs."""


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float
    """One standard error, taking tokens as independent."""


class Scorer:
    """Accumulates, chunk by chunk, how well `model` predicts a text and how far from `base`."""

    def __init__(self, model: Model, base: Model | None = None) -> None:
        if base and not _same_vocabulary(model, base):
            raise InputError(
                f"{base.info.path} has another vocabulary than {model.info.path}, so their "
                "predictions cannot be compared. Use a version of the same model as the base."
            )
        self._model, self._base = model, base
        self._losses: list[float] = []
        self._base_losses: list[float] = []
        self._divergences: list[float] = []

    def add(self, chunk: Sequence[int]) -> None:
        half = len(chunk) // 2
        logits = self._model.logits(chunk)
        base_logits = self._base.logits(chunk) if self._base else None
        for row, target in enumerate(chunk[half + 1 :], half):
            predicted = _log_softmax(logits[row])
            self._losses.append(-predicted[target])
            if base_logits is not None:
                expected = _log_softmax(base_logits[row])
                self._base_losses.append(-expected[target])
                self._divergences.append((np.exp(expected) * (expected - predicted)).sum())

    @property
    def tokens(self) -> int:
        return len(self._losses)

    def perplexity(self) -> Estimate:
        return _exp(_mean(self._losses))

    def base_perplexity(self) -> Estimate:
        return _exp(_mean(self._base_losses))

    def divergence(self) -> Estimate:
        """The mean of KL(base || model), in nats."""
        return _mean(self._divergences)


def split(model: Model, text: str, name: str) -> list[list[int]]:
    """The whole chunks of `text`. If the model wants a BOS, it replaces each one's first token."""
    length = model.info.context
    if length < MIN_CONTEXT:
        raise InputError(f"Perplexity needs a context of at least {MIN_CONTEXT}, not {length}.")
    ids = model.tokenize(text, parse_special=False)
    if len(ids) < length:
        raise InputError(
            f"{name} is too short: it has {len(ids):,} tokens and one chunk takes {length:,}. "
            "Use a longer text or a smaller context."
        )
    probe = model.tokenize("a")
    bos = probe[: probe.index(model.tokenize("a", add_special=False)[0])]
    starts = range(0, len(ids) - length + 1, length)
    return [bos + ids[start + len(bos) : start + length] for start in starts]


def _same_vocabulary(a: Model, b: Model) -> bool:
    if a.info.vocabulary != b.info.vocabulary:
        return False
    ours, theirs = (model.info.metadata.get("tokenizer.ggml.tokens") for model in (a, b))
    if ours and theirs:
        return bool(ours == theirs)
    # A model from safetensors has no list of tokens, so their texts are compared.
    return all(a.detokenize([token]) == b.detokenize([token]) for token in range(a.info.vocabulary))


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def _mean(samples: Sequence[float]) -> Estimate:
    error = np.std(samples, ddof=1) / math.sqrt(len(samples))
    return Estimate(float(np.mean(samples)), float(error))


def _exp(estimate: Estimate) -> Estimate:
    value = float(np.exp(estimate.value))
    return Estimate(value, value * estimate.error)
