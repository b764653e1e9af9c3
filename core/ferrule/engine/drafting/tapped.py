"""What the drafters share that read the target's hidden states.

The features of each final token wait on the host until a draft or a full page needs them. Storing
them runs only as much of the head as gives keys and values, so an idle drafter costs little.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ferrule import ir
from ferrule.engine.cache import CacheLayout
from ferrule.engine.drafting.drafter import Drafter, Track
from ferrule.engine.drafting.head_step import HeadStep
from ferrule.engine.graphs import MAX_ACTIVE
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Chunk, PagedCache, Tokens
from ferrule.engine.runner import bucket, buckets, plan_keys
from ferrule.engine.selection import CANDIDATES, select, selection_inputs
from ferrule.errors import BackendError, DeviceLostError
from ferrule.ir import Array, Dim, Graph, Tensor
from ferrule.models.head import Head
from ferrule.plugin import FEW_TOKENS
from ferrule.scheduler import Plan, Scheduler
from ferrule.weights import Checkpoint

H = TypeVar("H", bound=Head)

STORE = "store"


class Pass(NamedTuple):
    """A plan: what it does, and the most tokens and rows of logits that it takes."""

    kind: str
    tokens: int
    rows: int = 0
    selects: bool = False


@dataclass(eq=False)
class Backlog(Track):
    end: int
    features: Array
    """Of the positions just before `end`: all that are not in the cache, and at least the last."""

    def pending(self, count: int) -> Array:
        """Those of the next positions that the cache lacks."""
        return self.features[len(self.features) - self.end + self.sequence.cached :][:count]


class Tapped(Drafter, Generic[H]):
    widest: int
    """The most tokens in a pass that drafts."""

    def __init__(
        self, options: LoadOptions, checkpoint: Checkpoint, head: H, usual: int, most: int | None
    ) -> None:
        super().__init__(options, usual, most)
        self.checkpoint, self.tap = checkpoint, head.features
        self._head: H | None = head
        self._selects = False

    @property
    def head(self) -> H:
        assert self._head
        return self._head

    def passes(self, tokens: int, rows: int) -> Sequence[str]:
        """The kinds of pass that may draft with these limits."""
        raise NotImplementedError

    def trace(self, kind: str, step: HeadStep, rows: int) -> dict[str, Tensor]:
        """Gives "logits" and any other outputs, or for `STORE` none."""
        raise NotImplementedError

    def graphs(self, layout: CacheLayout, scheduler: Scheduler | None = None) -> list[Graph]:
        selects = bool(scheduler and self._can_select(scheduler))
        passes = self._passes(layout, slice(None if scheduler else 1))
        return [self._graph(each, layout) for each in passes if selects or not each.selects]

    def start(self, scheduler: Scheduler, layout: CacheLayout) -> None:
        """What cannot be loaded or run fails now, and a lone reply waits for no plan."""
        self.cache = PagedCache(scheduler, layout)
        self._selects = self._can_select(scheduler)
        for each in self._passes(layout, slice(None)):
            if each.kind == STORE or (each.tokens <= FEW_TOKENS and each.selects == self._selects):
                self._plan(each)

    def close(self) -> None:
        super().close()
        self._head = None

    def follow(self, sequence: Tokens) -> Track:
        return Backlog(sequence, sequence.cached, np.empty((0, self.head.feature_width), "f4"))

    def observe(self, track: Track, span: range, features: Array | None) -> None:
        assert isinstance(track, Backlog) and features is not None
        if span.stop > track.end:
            kept = track.pending(len(track.features))
            track.features = np.concatenate([kept, features[track.end - span.start :]])
            track.end = span.stop

    def settle(self, tracks: Sequence[tuple[Track, int, Sequence[int]]]) -> None:
        assert self.cache
        size, ahead = self.cache.layout.chunk, self.lookahead
        goals = {track: min(length, len(track.sequence.ids) - ahead) for track, length, _ in tracks}
        while goals := {
            track: goal for track, goal in goals.items() if goal > track.sequence.cached
        }:
            batch, room = {}, size
            for track, goal in goals.items():
                # What is over goes first: a window must keep all of the last step for checkpoints.
                if (count := (goal - track.sequence.cached) % size or size) <= room:
                    batch[track], room = count, room - count
            chunks, features = self.catching_up(batch, 0)
            self.cache.run(self._plan(Pass(STORE, bucket(size - room, size))), chunks, features)

    def catching_up(
        self, counts: Mapping[Track, int], outputs: int
    ) -> tuple[list[Chunk], dict[str, Array]]:
        """The chunks and the input of a pass over so many more positions of each track."""
        chunks, features = [], []
        for track, count in counts.items():
            assert isinstance(track, Backlog)
            first = track.sequence.cached + self.lookahead
            chunks.append(
                Chunk(track.sequence, count, outputs, track.sequence.ids[first : first + count])
            )
            features.append(track.pending(count))
        return chunks, {"features": np.concatenate(features)}

    def run(
        self, kind: str, chunks: Sequence[Chunk], given: Mapping[str, Array], candidates: bool
    ) -> dict[str, Array]:
        """`candidates` says that a row's best few logits will do."""
        assert self.cache
        tokens, rows = sum(x.count for x in chunks), sum(x.outputs for x in chunks)
        most_tokens, most_rows = buckets(tokens, rows, min(self.cache.layout.chunk, self.widest))
        if selects := candidates and self._selects and rows <= MAX_ACTIVE:
            most_rows = min(most_rows, MAX_ACTIVE)
            given = {**given, **selection_inputs(rows, most_rows)}
        return self.cache.run(
            self._plan(Pass(kind, most_tokens, most_rows, selects)), chunks, given
        )

    def scores(self, outputs: Mapping[str, Array], row: int) -> tuple[Array, Array | None]:
        """A row's logits, and the target's tokens that they are for, unless that is every one."""
        logits, ids = outputs["logits"][row], self.head.ids
        if "ids" not in outputs:
            return logits, ids
        return logits, outputs["ids"][row] if ids is None else ids[outputs["ids"][row]]

    def _passes(self, layout: CacheLayout, sizes: slice) -> list[Pass]:
        """`sizes` picks among them, from the smallest up."""
        keys = plan_keys(min(layout.chunk, self.widest))[sizes]
        passes = [Pass(kind, *key) for key in keys for kind in self.passes(*key[:2])]
        stores = {bucket(count, layout.chunk) for count in (1, FEW_TOKENS, layout.chunk)}
        return passes + [Pass(STORE, size) for size in sorted(stores)[sizes]]

    def _graph(self, key: Pass, layout: CacheLayout) -> Graph:
        step = HeadStep(key.tokens, layout)
        outputs = self.trace(key.kind, step, key.rows)
        return Graph(outputs | select(outputs["logits"]) if key.selects else outputs, step.updates)

    def _plan(self, key: Pass) -> Plan:
        cache = self.cache
        assert cache
        return cache.plan(key, lambda: self._graph(key, cache.layout))

    def _can_select(self, scheduler: Scheduler) -> bool:
        """On the host there is no copy for a selection to save."""
        if self.head.vocabulary <= CANDIDATES:
            return False
        normed = ir.input("normed", [Dim("outputs", MAX_ACTIVE), self.head.cfg.width])
        try:
            (outline,) = scheduler.outline(Graph(select(self.head.score(normed))))
        except DeviceLostError:
            raise
        except BackendError:  # An op is declined, and may not or cannot fall back.
            return False
        return not any(stage.device.host for stage in outline.stages)
