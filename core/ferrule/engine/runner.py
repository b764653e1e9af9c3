"""Runs a network's steps: picks the plan for a ragged batch."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.engine.adapted import Adapted
from ferrule.engine.graphs import MAX_ACTIVE, Tap, can_select, feature_graph, step_graph
from ferrule.engine.paged import Chunk, PagedCache
from ferrule.engine.selection import selection_inputs
from ferrule.ir import Array
from ferrule.nn import Encoder, Network
from ferrule.plugin import FEW_TOKENS
from ferrule.scheduler import Plan

MAX_OUTPUTS = 128
"""The most rows of logits in a step. It bounds the arena, since a row is the whole vocabulary."""

PlanKey = tuple[int, int, bool]
"""The most tokens, the most rows of logits, and whether it ends in a selection."""


class Runner:
    def __init__(self, network: Encoder, cache: PagedCache, tap: Tap | None = None) -> None:
        """With a `tap`, a step also gives its result for every token, as "tapped"."""
        self._network: Encoder | None = network
        self._adapted = network if isinstance(network, Adapted) else None
        self.cache = cache
        self._tap = tap
        self._chunk = cache.layout.chunk
        self._selects: dict[int, bool] = {}
        if not isinstance(network, Network):
            self._feature_plan(self._chunk)
            return
        # The plans of the default options. The first is planned anew if the prefill plan moves the
        # cache to the host.
        for tokens in (1, self._chunk, 1):
            self._plan(tokens, 1, self._can_select(1))

    def run(self, chunks: Sequence[Chunk], select: bool = False) -> dict[str, Array]:
        """Gives a row of "logits" for each that the chunks want. With `select`, and a device that
        can, they are those of the candidates alone, and "ids" has their tokens."""
        tokens = rows = 0
        for chunk in chunks:
            tokens += chunk.count
            rows += chunk.outputs
        if self.cache.layout.pictures and any(chunk.pictured for chunk in chunks):
            tokens = self._chunk  # Only the largest plans take a picture's rows.
        # Plans are keyed on the buckets of these two counts, and never on the cache's length.
        most_tokens, most_rows = buckets(tokens, rows, self._chunk)
        sampled, given = min(most_rows, MAX_ACTIVE), None
        if select := select and rows <= sampled and self._can_select(sampled):
            most_rows, given = sampled, selection_inputs(rows, sampled)
        if self._adapted:
            given = {**(given or {}), **self._adapted.inputs(chunks)}
        return self.cache.run(self._plan(most_tokens, most_rows, select), chunks, given)

    def prepare(self, tokens: int, rows: int) -> None:
        """Makes the plan for such a step now, so that no reply waits for it."""
        tokens, rows = buckets(tokens, rows, self._chunk)
        self._plan(tokens, rows, self._can_select(rows))

    def features(self, chunks: Sequence[Chunk]) -> Array:
        """Gives a row for every token."""
        tokens = bucket(sum(chunk.count for chunk in chunks), self._chunk)
        given = self._adapted.inputs(chunks) if self._adapted else None
        return self.cache.run(self._feature_plan(tokens), chunks, given)["features"]

    def close(self) -> None:
        # Their weights keep the file open and mapped.
        self._network = self._adapted = self._tap = None

    def _can_select(self, outputs: int) -> bool:
        if outputs not in self._selects:
            assert self._network
            cache = self.cache
            self._selects[outputs] = can_select(
                self._network, cache.layout, cache.scheduler, outputs
            )
        return self._selects[outputs]

    def _plan(self, tokens: int, outputs: int, selects: bool) -> Plan:
        network, key = self._network, (tokens, outputs, selects)
        assert network
        return self.cache.plan(key, lambda: step_graph(network, self.cache.layout, *key, self._tap))

    def _feature_plan(self, tokens: int) -> Plan:
        network = self._network
        assert network
        return self.cache.plan(tokens, lambda: feature_graph(network, self.cache.layout, tokens))


def plan_keys(chunk: int) -> list[PlanKey]:
    """Every plan that a step may ask for, on a device that can select."""
    counts = 1, FEW_TOKENS, FEW_TOKENS + 1
    sizes = [buckets(tokens, rows, chunk) for tokens in counts for rows in counts]
    selecting = [(tokens, min(rows, MAX_ACTIVE), True) for tokens, rows in sizes]
    return sorted({*((tokens, rows, False) for tokens, rows in sizes), *selecting})


def buckets(tokens: int, rows: int, chunk: int) -> tuple[int, int]:
    """The limits of the plan for a step with so many tokens and rows of logits."""
    most_tokens = bucket(tokens, chunk)
    return most_tokens, bucket(rows, min(most_tokens, MAX_OUTPUTS))


def bucket(count: int, most: int) -> int:
    return 1 if count <= 1 else min(FEW_TOKENS, most) if count <= FEW_TOKENS else most
