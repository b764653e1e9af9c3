"""What every drafter is to the engine.

Around each step the engine calls `draft`, runs the target, and calls `observe`; and if the target
has filled a page, `settle`. A drafter is told only of tokens that are final. If any of these
fails, its tracks are dropped, and the sequences followed anew.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ferrule.engine.cache import CacheLayout
from ferrule.engine.graphs import Tap
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import PagedCache, Tokens
from ferrule.engine.sampler import Odds, Sampler
from ferrule.ir import Array, Graph
from ferrule.scheduler import Scheduler
from ferrule.weights import Checkpoint

SPACE = "draft_"
"""It starts the names of a drafter's pools, and of the weights in a file of its own."""


@dataclass(eq=False)
class Track:
    """What a drafter holds for one sequence. A subclass adds to it."""

    sequence: Tokens
    """Its part of the drafter's cache. `ids` is the request's own list, and grows by itself."""


class Draft(NamedTuple):
    tokens: Sequence[int]
    odds: Sequence[Odds]
    """What each was drawn from, for rejection sampling. Empty if they are to be matched."""


NO_DRAFT = Draft((), ())


@dataclass(eq=False)
class Ask:
    """A request for up to `length` tokens after the last of the track's `ids`. They always fit the
    context, and with the tokens before them, one step."""

    track: Track
    length: int
    n_min: int
    p_min: float
    sampler: Sampler | None
    """To draw with, or None for the likeliest."""
    tokens: list[int] = field(default_factory=list)
    odds: list[Odds] = field(default_factory=list)

    @property
    def greedy(self) -> bool:
        """Whether only the best token of a row matters."""
        return not (self.sampler or self.p_min)

    def extend(self, logits: Array, ids: Array | None = None) -> bool:
        """Adds a token by the logits of `ids`, or with None of every token. Says whether it did,
        and wants another."""
        best = int(logits.argmax())
        if not math.isfinite(peak := float(logits[best])):
            return False
        # What a draw gave must not decide whether it is judged, or the result would be biased. So
        # p_min is of the likeliest token, and cannot cut a drawn draft to below n_min.
        bound = self.sampler and 0 < len(self.tokens) < self.n_min
        if self.p_min and not bound and self.p_min * np.exp(logits - peak).sum() > 1:
            return False
        if self.sampler:
            start = len(self.track.sequence.ids)
            token, odds = self.sampler.propose(logits, ids, start, len(self.tokens))
            self.odds.append(odds)
        else:
            token = best if ids is None else int(ids[best])
        self.tokens.append(token)
        return len(self.tokens) < self.length


class Drafter:
    """Itself it drafts nothing. Until `start` it takes no memory, so a fit can measure it."""

    lookahead = 0
    """How many of the tokens after a position its keys for that position depend on."""
    tap: Tap | None = None
    """What it reads of the target's hidden states."""
    checkpoint: Checkpoint | None = None
    """Its weights, if it has a cache."""
    cache: PagedCache | None = None

    def __init__(self, options: LoadOptions, usual: int = 0, most: int | None = None) -> None:
        """Its n_max is `usual` unless the options have one, and no more than `most`."""
        n_max = options.n_max or max(usual, options.n_min)
        self.n_max = min(n_max, most or n_max) if usual else 0
        self.n_min = min(options.n_min, self.n_max)
        self._p_min = options.p_min
        self._draws = options.verify == "rejection"

    def layout(self, target: CacheLayout) -> CacheLayout:
        """That of its own cache, in which it may go back by a whole draft."""
        return CacheLayout(
            target.dtype,
            target.context,
            target.sequences,
            target.chunk,
            snapshots=self.n_max,
            slack=self.n_max + 2,
            space=SPACE,
        )

    def graphs(self, layout: CacheLayout, scheduler: Scheduler | None = None) -> list[Graph]:
        """Of every plan that it may ever make, the one of a single token first. With no scheduler
        to ask, only that one is needed."""
        return []

    def start(self, scheduler: Scheduler, layout: CacheLayout) -> None:
        """Sets `cache`, if it has one, and makes a first plan there, which has all its pools."""

    def close(self) -> None:
        """Drops whatever holds weights, as they keep their file open."""
        self.checkpoint = self.tap = None

    def follow(self, sequence: Tokens) -> Track:
        """The first `sequence.cached` tokens are in the target's cache and in its own. The target
        goes on from there, and reads at least one more before any `draft`."""
        return Track(sequence)

    def observe(self, track: Track, span: range, features: Array | None) -> None:
        """The target has read these positions, which are final, and `tap` gave these rows for
        them. It forgets its draft. The span may start before the last one's end, if the target
        had to read tokens again. Unless the request has ended, `ids` has a token after it."""

    def settle(self, tracks: Sequence[tuple[Track, int, Sequence[int]]]) -> None:
        """Brings each track's cache up to that length, all of which it has observed, or as near
        as `lookahead` allows. The last item is for `Chunk.marks`. There may be more tokens than
        fit one step."""

    def ask(self, track: Track, length: int, sampler: Sampler) -> Ask:
        draws = self._draws and not sampler.greedy
        return Ask(track, length, self.n_min, self._p_min, sampler if draws else None)

    def draft(self, asks: Sequence[Ask]) -> None:
        """Fills them, each with its `extend` or straight into its `tokens`."""
