"""Picks the next token: bias, penalties, top-k, top-p, min-p, temperature, in that order."""

from __future__ import annotations

import hashlib
import math
import secrets
import struct
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ferrule.engine.options import GenerationOptions
from ferrule.engine.selection import CANDIDATES
from ferrule.errors import InputError, ModelError
from ferrule.ir import Array

_COLUMNS = 1024
_FEW = _COLUMNS // 4
_VERDICT, _PROPOSAL = 1, 2
"""What a draw is for, if not a pick."""

Odds = tuple[Array, Array]
"""A distribution: the tokens that are possible, and their probabilities."""

_Candidates = tuple[list[int], list[float]] | tuple[Array, Array]
"""The ids that pass the filters, and the running sum of their weights."""


class Sampler:
    """Keeps no state: a draw depends on the seed and the position alone, so neither batching nor
    rolling back can change it."""

    def __init__(self, options: GenerationOptions) -> None:
        self._options = options
        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        bias = options.logit_bias or {}
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)
        self._penalizes = options.repeat_last_n > 0 and (
            options.repeat_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        self.greedy = options.temperature == 0
        self.takes_candidates = self._reach() <= CANDIDATES
        """Whether `pick_among` is sure to give what `pick` would."""

    def pick(self, logits: Array, history: Sequence[int]) -> int:
        """The token that follows `history`. `logits` is changed."""
        self._adjust(logits, history)
        return self._draw(logits, len(history))

    def pick_among(self, ids: Array, logits: Array, history: Sequence[int]) -> int:
        """`pick`, from the candidates alone: the best logits in order, the earliest of equals."""
        ids, logits = self._adjusted_among(ids, logits, history)
        return int(ids[self._draw(logits, len(history), whole=False)])

    def propose(self, logits: Array, ids: Array | None, start: int, index: int) -> tuple[int, Odds]:
        """Draws a token of the draft that starts at that position, apart from all other draws."""
        odds = self._odds(logits, ids, start + index, whole=True)
        return _drawn(*odds, self._uniform(start, _PROPOSAL + index)), odds

    def judge(
        self, logits: Array, history: Sequence[int], ids: Array | None, guess: int, odds: Odds
    ) -> int:
        """Rejection sampling: `guess`, which was drawn from `odds`, or another token, such that
        each has the chance that it has in `pick`."""
        if ids is None:
            self._adjust(logits, history)
        else:
            ids, logits = self._adjusted_among(ids, logits, history)
        (tokens, wanted), (offered, chances) = (
            self._odds(logits, ids, len(history), whole=ids is None),
            odds,
        )
        threshold = self._uniform(len(history), _VERDICT) * chances[offered == guess].sum()
        if threshold < wanted[tokens == guess].sum():
            return guess
        _, ours, theirs = np.intersect1d(tokens, offered, assume_unique=True, return_indices=True)
        excess = wanted.copy()
        excess[ours] = np.maximum(wanted[ours] - chances[theirs], 0)
        return _drawn(tokens, excess if excess.any() else wanted, self._uniform(len(history)))

    def _adjust(self, logits: Array, history: Sequence[int]) -> None:
        if len(self._biased):
            logits[self._biased] += self._bias
        if self._penalizes:
            self._penalize(logits, history[-self._options.repeat_last_n :])

    def _adjusted_among(
        self, ids: Array, logits: Array, history: Sequence[int]
    ) -> tuple[Array, Array]:
        if len(self._biased) or self._penalizes:
            by_id = ids.argsort()  # Lowering makes new ties, which also go to the earliest.
            ids, logits = ids[by_id], logits[by_id]
            places = {token: place for place, token in enumerate(ids.tolist())}
            for token, bias in zip(self._biased.tolist(), self._bias, strict=True):
                if token in places:
                    logits[places[token]] += bias
            if self._penalizes:
                recent = history[-self._options.repeat_last_n :]
                self._penalize(logits, [places[token] for token in recent if token in places])
        return ids, logits

    def _odds(self, logits: Array, ids: Array | None, position: int, whole: bool) -> Odds:
        peak = self._checked(float(logits.max()), position)
        places, bounds = self._candidates(logits, peak, whole)
        tokens = np.asarray(places) if ids is None else ids[places]
        return tokens, np.diff(bounds, prepend=0) / bounds[-1]

    def _reach(self) -> float:
        """How many of the best logits a pick can depend on. Each token that is lowered makes room
        for one more, and one that is raised may come from anywhere."""
        options = self._options
        kept = 1 if options.temperature == 0 else options.top_k or math.inf
        penalties = options.repeat_penalty - 1, options.presence_penalty, options.frequency_penalty
        if (self._bias > 0).any() or (self._penalizes and min(penalties) < 0):
            return math.inf
        return kept + len(self._biased) + (options.repeat_last_n if self._penalizes else 0)

    def _draw(self, logits: Array, position: int, whole: bool = True) -> int:
        """A place in `logits`, which are the `whole` vocabulary's or the candidates'."""
        best = int(logits.argmax())
        peak = self._checked(float(logits[best]), position)
        if self.greedy:
            return best
        ids, bounds = self._candidates(logits, peak, whole)
        return int(ids[bisect_right(bounds, self._uniform(position) * bounds[-1])])

    def _checked(self, peak: float, position: int) -> float:
        if peak == -math.inf and len(self._biased):
            within = " that the grammar allows" * self._options.constrains
            raise InputError(f"logit_bias forbids every token{within}.")
        if not math.isfinite(peak):
            raise ModelError(
                f"The model's logits at position {position} are not finite. Its file may be "
                "damaged, or its values too large for the cache: try kv_type='f32'."
            )
        return peak

    def _penalize(self, logits: Array, recent: Sequence[int]) -> None:
        options, counts = self._options, Counter(recent)
        ids, times = list(counts), np.array(list(counts.values()))
        seen = logits[ids]
        seen = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        logits[ids] = seen - times * options.frequency_penalty - options.presence_penalty

    def _candidates(self, logits: Array, peak: float, whole: bool = True) -> _Candidates:
        """Only the ids that might pass the filters are sorted, never the vocabulary."""
        top_k, top_p, min_p = self._options.top_k, self._options.top_p, self._options.min_p
        floor = peak + math.log(min_p) if min_p else -math.inf
        if 0 < top_k < len(logits) or not whole:
            if top_k <= _FEW:
                return self._among_few(logits, peak, floor)
            ids = _descending(logits, _top_k_floor(logits, top_k))[:top_k]
            odds = np.exp(logits[ids] - peak, dtype=np.float64)
            total = odds.sum()
        elif top_p < 1:
            total = np.exp(logits - peak).sum(dtype=np.float64)
            # All the tokens that are less likely than this cannot add up to 1 - top_p.
            negligible = peak + min(math.log((1 - top_p) * total / len(logits)), 0)
            ids = _descending(logits, max(floor, negligible))
            odds = np.exp(logits[ids] - peak, dtype=np.float64)
        else:
            ids = np.flatnonzero(logits >= floor)
        if top_p < 1:
            ids = ids[: odds.cumsum().searchsorted(top_p * total) + 1]
        ids = ids[logits[ids] >= floor]
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - peak) / self._options.temperature)
        return ids, weights.cumsum()

    def _among_few(self, logits: Array, peak: float, floor: float) -> _Candidates:
        """The same for a small `top_k`, on lists. A step streams the weights through every cache,
        and each NumPy function then costs more to fetch than a few dozen values do to compute."""
        options = self._options
        (ids,) = (logits >= _top_k_floor(logits, options.top_k)).nonzero()
        found = dict(zip(ids.tolist(), logits[ids].tolist(), strict=True))
        best = sorted(found, key=found.__getitem__, reverse=True)[: options.top_k]
        if options.top_p < 1:
            odds = list(accumulate([math.exp(found[token] - peak) for token in best]))
            del best[bisect_left(odds, options.top_p * odds[-1]) + 1 :]
        best = [token for token in best if found[token] >= floor]
        weights = [math.exp((found[token] - peak) / options.temperature) for token in best]
        return best, list(accumulate(weights))

    def _uniform(self, position: int, purpose: int = 0) -> float:
        key = struct.pack("<QII", self._seed, position, purpose)
        digest = hashlib.blake2b(key, digest_size=8).digest()
        return (int.from_bytes(digest, "little") >> 11) / 2**53


def _drawn(tokens: Array, weights: Array, uniform: float) -> int:
    bounds = weights.cumsum()
    return int(tokens[bounds.searchsorted(uniform * bounds[-1], "right")])


def _top_k_floor(logits: Array, k: int) -> float:
    """A value that `k` logits reach, and few more: the kth largest of some columns' peaks."""
    if k <= _FEW and len(logits) >= _COLUMNS:
        logits = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(0)
    return float(np.partition(logits, -k)[-k])


def _descending(logits: Array, floor: float) -> Array:
    ids = np.flatnonzero(logits >= floor)
    return ids[np.argsort(-logits[ids], kind="stable")]
