"""Runs steps: lays a ragged batch out as arrays, and picks its plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ferrule.engine.cache import CacheLayout
from ferrule.engine.graphs import MAX_ACTIVE, can_select, feature_graph, step_graph
from ferrule.engine.pages import Pages
from ferrule.engine.selection import selection_inputs
from ferrule.errors import OutOfMemoryError
from ferrule.ir import Array, Graph
from ferrule.nn import Encoder, Network
from ferrule.plugin import FEW_TOKENS
from ferrule.scheduler import Plan, Scheduler

MAX_OUTPUTS = 128
"""The most rows of logits in a step. It bounds the arena, since a row is the whole vocabulary."""

T = TypeVar("T")
PlanKey = tuple[int, int, bool]
"""The most tokens, the most rows of logits, and whether it ends in a selection."""


@dataclass(eq=False)
class Tokens:
    """A sequence, of which the first `cached` tokens are in the cache."""

    ids: list[int]
    cached: int = 0
    pages: dict[str, list[int]] = field(default_factory=dict)
    """By the name of their pools' length."""


@dataclass(frozen=True)
class Chunk:
    """A sequence's next `count` tokens, of which the last `outputs` get logits."""

    sequence: Tokens
    count: int
    outputs: int


class Runner:
    def __init__(self, network: Encoder, scheduler: Scheduler, layout: CacheLayout) -> None:
        self._network: Encoder | None = network
        self._scheduler = scheduler
        self._layout = layout
        self._chunk = layout.chunk
        self._causal = isinstance(network, Network)
        self._pages: dict[str, Pages] = {}
        self._selects: dict[int, bool] = {}
        if not self._causal:
            self._feature_plan(layout.chunk)
            return
        # The plans of the default options. The first is planned anew if the prefill plan moves the
        # cache to the host.
        for tokens in (1, layout.chunk, 1):
            self._plan(tokens, 1, self._can_select(1))

    def step(self, chunks: Sequence[Chunk]) -> Array:
        """Gives the logits that the chunks want, in order."""
        return self.run(chunks, select=False)["logits"]

    def run(self, chunks: Sequence[Chunk], select: bool) -> dict[str, Array]:
        """Gives a row of "logits" for each that the chunks want. With `select`, and a device that
        can, they are those of the candidates alone, and "ids" has their tokens."""
        inputs, rows = self._with_room(self._inputs, chunks)
        inputs["rows"] = np.array(rows, np.int32)
        # Plans are keyed on the buckets of these two counts, and never on the cache's length.
        most_tokens, most_rows = _buckets(len(inputs["tokens"]), len(rows), self._chunk)
        sampled = min(most_rows, MAX_ACTIVE)
        if select := select and self._can_select(sampled):
            most_rows = sampled
            inputs.update(selection_inputs(len(rows), most_rows))
        plan = self._with_room(self._plan, most_tokens, most_rows, select)
        return self._advance(plan, inputs, chunks)

    def features(self, chunks: Sequence[Chunk]) -> Array:
        """Gives a row for every token."""
        inputs, _ = self._with_room(self._inputs, chunks)
        plan = self._with_room(self._feature_plan, _bucket(len(inputs["tokens"]), self._chunk))
        return self._advance(plan, inputs, chunks)["features"]

    def release(self, sequence: Tokens) -> None:
        """Needs no lock, so a dropped stream may call it from any thread, at any moment."""
        held, sequence.pages, sequence.cached = sequence.pages, {}, 0
        for dim, pages in held.items():
            self._pages[dim].release(pages)

    def close(self) -> None:
        self._scheduler.close()
        self._network = None  # Its weights keep the file open and mapped.

    def _with_room(self, prepare: Callable[..., T], *arguments: object) -> T:
        """An earlier batch may have left pools longer than a fit counted on."""
        try:
            return prepare(*arguments)
        except OutOfMemoryError:
            if not sum(pages.trim() for pages in self._pages.values()):
                raise
        return prepare(*arguments)

    def _inputs(self, chunks: Sequence[Chunk]) -> tuple[dict[str, Array], list[int]]:
        """Also gives the rows that want logits."""
        tokens: list[int] = []
        rows: list[int] = []
        sequences: list[int] = []
        positions: list[int] = []
        ends: list[int] = []
        spans = [range(c.sequence.cached, c.sequence.cached + c.count) for c in chunks]
        for index, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
            tokens += chunk.sequence.ids[span.start : span.stop]
            rows += range(len(tokens) - chunk.outputs, len(tokens))
            sequences += [index] * chunk.count
            positions += span
            ends += (
                range(span.start + 1, span.stop + 1) if self._causal else [span.stop] * len(span)
            )
        columns = np.array([tokens, sequences, positions, ends], np.int32)
        inputs = dict(zip(("tokens", "sequences", "positions", "ends"), columns, strict=True))
        for dim, pages in self._pages.items():
            inputs |= pages.inputs([c.sequence.pages.setdefault(dim, []) for c in chunks], spans)
        return inputs, rows

    def _advance(
        self, plan: Plan, inputs: dict[str, Array], chunks: Sequence[Chunk]
    ) -> dict[str, Array]:
        outputs = self._scheduler.run(plan, inputs)
        for chunk in chunks:
            chunk.sequence.cached += chunk.count
        return outputs

    def _can_select(self, outputs: int) -> bool:
        if outputs not in self._selects:
            assert self._network
            self._selects[outputs] = can_select(
                self._network, self._layout, self._scheduler, outputs
            )
        return self._selects[outputs]

    def _plan(self, tokens: int, outputs: int, selects: bool) -> Plan:
        network, key = self._network, (tokens, outputs, selects)
        assert network
        return self._scheduler.plan(
            key, lambda: self._paged(step_graph(network, self._layout, *key))
        )

    def _feature_plan(self, tokens: int) -> Plan:
        network, layout = self._network, self._layout
        assert network
        return self._scheduler.plan(
            tokens, lambda: self._paged(feature_graph(network, layout, tokens))
        )

    def _paged(self, graph: Graph) -> Graph:
        """The first graph shows which pools there are, and they get their lengths before it is
        planned."""
        for dim in self._layout.extents(graph):
            if dim not in self._pages:
                self._pages[dim] = Pages(dim, self._layout, self._scheduler)
        return graph


def plan_keys(chunk: int) -> list[PlanKey]:
    """Every plan that a step may ask for, on a device that can select."""
    counts = 1, FEW_TOKENS, FEW_TOKENS + 1
    sizes = [_buckets(tokens, rows, chunk) for tokens in counts for rows in counts]
    selecting = [(tokens, min(rows, MAX_ACTIVE), True) for tokens, rows in sizes]
    return sorted({*((tokens, rows, False) for tokens, rows in sizes), *selecting})


def _buckets(tokens: int, rows: int, chunk: int) -> tuple[int, int]:
    most_tokens = _bucket(tokens, chunk)
    return most_tokens, _bucket(rows, min(most_tokens, MAX_OUTPUTS))


def _bucket(count: int, most: int) -> int:
    return 1 if count <= 1 else min(FEW_TOKENS, most) if count <= FEW_TOKENS else most
