"""Sequences over a cache's pools: where their tokens go in a step, and how they go back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ferrule.engine.cache import PAGE_SIZE, CacheLayout, pool_bytes, suffix
from ferrule.engine.conditions import PLAIN, Conditions
from ferrule.engine.pages import GONE, Pages
from ferrule.engine.pictured import picture_inputs
from ferrule.errors import OutOfMemoryError
from ferrule.ir import Array, Graph
from ferrule.scheduler import Plan, Scheduler


@dataclass(eq=False)
class Tokens:
    """A sequence, of which the first `cached` tokens are in one cache."""

    ids: list[int]
    cached: int = 0
    pages: dict[Pages, list[int]] = field(default_factory=dict)
    states: dict[int, int] = field(default_factory=dict)
    """The recurrent states that it can go on from, by how many tokens each has seen."""
    conditions: Conditions = PLAIN


@dataclass(slots=True)
class Chunk:
    """A sequence's next `count` tokens, of which the last `outputs` get logits."""

    sequence: Tokens
    count: int
    outputs: int
    tokens: Sequence[int] | None = None
    """In place of the sequence's own, such as with a draft."""
    marks: Sequence[int] = ()
    """The lengths, in order, at which a recurrent state is to be kept as well as at the end."""
    whole: bool = False
    """Whether its tokens also see the later ones in it."""
    spare: int = 0
    """How many of its tokens come after those that get logits."""

    @property
    def pictured(self) -> bool:
        start = self.sequence.cached
        return any(self.sequence.conditions.pictures.within(start, start + self.count))


class PagedCache:
    """Its owner holds the scheduler's guard, but for `drop`."""

    def __init__(self, scheduler: Scheduler, layout: CacheLayout) -> None:
        self.scheduler = scheduler
        self.layout = layout
        self.keys: list[Pages] = []
        """One for the layers that see everything, and one for each length of window."""
        self.states: Pages | None = None
        self._dropped: deque[Tokens] = deque()

    @property
    def pages(self) -> list[Pages]:
        return [*self.keys, *([] if self.states is None else [self.states])]

    def plan(self, key: Hashable, build: Callable[[], Graph]) -> Plan:
        """The first plan must use every pool, and come before any run."""
        return self.scheduler.plan((self.layout.space, key), lambda: self._declared(build()))

    def run(
        self, plan: Plan, chunks: Sequence[Chunk], given: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """A step, with the inputs that are `given` too. If it fails, the sequences are as they
        were, but that one with a recurrent state may have lost all that it had cached."""
        self.sweep()
        inputs, spans = _batch(chunks)
        if width := self.layout.pictures:
            pictures = (chunk.sequence.conditions.pictures for chunk in chunks)
            inputs |= picture_inputs(inputs, zip(pictures, spans, strict=True), width)
        inputs.update(given or ())
        for pages in self.keys:
            inputs |= self._paging(pages, chunks, spans)
        fresh = [] if self.states is None else _fresh_states(self.states, chunks, spans)
        try:
            if self.states is not None:
                inputs |= _runs(self.states, chunks, spans, fresh)
            outputs = self.scheduler.run(plan, inputs)
        except BaseException:
            for chunk in chunks if self.states is not None else ():
                self.release(chunk.sequence)
            raise
        for chunk, span in zip(chunks, spans, strict=True):
            chunk.sequence.cached = span.stop
        return outputs

    def rewind(self, sequence: Tokens, length: int) -> None:
        """Forgets all past `length`, and with recurrent states, all past the last one before it.
        A window allows no going back past the last step's start, less the layout's `slack`."""
        if length >= sequence.cached:
            return
        if self.states is not None:
            if not (length := max((at for at in sequence.states if at <= length), default=0)):
                return self.release(sequence)
            self.states.release(sequence.states.pop(at) for at in [*sequence.states] if at > length)
        sequence.cached = length

    def unmark(self, sequence: Tokens) -> None:
        """Frees all its recurrent states but the last."""
        if self.states is not None and len(states := sequence.states) > 1:
            self.states.release(states.pop(at) for at in [*states] if at != sequence.cached)

    def release(self, sequence: Tokens) -> None:
        held, states = sequence.pages, sequence.states
        sequence.cached, sequence.pages, sequence.states = 0, {}, {}
        for pages, own in held.items():
            pages.release(reversed(own))
        if self.states is not None:
            self.states.release(states.values())

    def drop(self, sequence: Tokens) -> None:
        """A `release` that waits for the next `sweep`, and so needs no lock."""
        self._dropped.append(sequence)

    def sweep(self) -> None:
        while self._dropped:
            self.release(self._dropped.popleft())

    def _declared(self, graph: Graph) -> Graph:
        """Pools get their lengths before they are planned."""
        for dim, pools in pool_bytes(graph).items():
            if all(pages.dim != dim for pages in self.pages):
                pages = Pages(dim, pools, self.layout, self.scheduler)
                if pages.recurrent:
                    self.states = pages
                else:
                    self.keys.append(pages)
        return graph

    def _paging(
        self, pages: Pages, chunks: Sequence[Chunk], spans: Sequence[range]
    ) -> dict[str, Array]:
        """Gives each sequence room for its span of positions, and says where that is."""
        table, slots = np.zeros((len(chunks), self.layout.pages_per_sequence), np.int32), []
        for row, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
            own = chunk.sequence.pages.setdefault(pages, [])
            if pages.window:
                _forget(pages, own, first_seen(pages, span.start - self.layout.slack))
            while len(own) * PAGE_SIZE < span.stop:
                own.append(pages.take())
            table[row, : len(own)] = own
            slots += [own[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in span]
        end = suffix(pages.window)
        return {f"page_table{end}": table, f"slots{end}": np.array(slots, np.int32)}


def first_seen(pages: Pages, position: int) -> int:
    """The first of a sequence's pages that the token at `position` reads."""
    return max(position - pages.window + 1, 0) // PAGE_SIZE if pages.window else 0


def _forget(pages: Pages, own: list[int], count: int) -> None:
    """Frees those of the first `count` that it still has."""
    for index in reversed(range(count)):
        if own[index] == GONE:
            break
        page, own[index] = own[index], GONE
        pages.release([page])


def _batch(chunks: Sequence[Chunk]) -> tuple[dict[str, Array], list[range]]:
    tokens: list[int] = []
    rows: list[int] = []
    sequences: list[int] = []
    positions: list[int] = []
    ends: list[int] = []
    spans = []
    for index, chunk in enumerate(chunks):
        sequence, count = chunk.sequence, chunk.count
        spans.append(span := range(sequence.cached, sequence.cached + count))
        tokens += sequence.ids[span.start : span.stop] if chunk.tokens is None else chunk.tokens
        rows += range(len(tokens) - chunk.spare - chunk.outputs, len(tokens) - chunk.spare)
        sequences += [index] * count
        positions += span
        ends += [span.stop] * count if chunk.whole else range(span.start + 1, span.stop + 1)
    columns = np.array([tokens, sequences, positions, ends], np.int32)
    inputs = dict(zip(("tokens", "sequences", "positions", "ends"), columns, strict=True))
    return inputs | {"rows": np.array(rows, np.int32)}, spans


def _stops(chunk: Chunk, span: range) -> list[int]:
    """A chunk is cut into runs at its marks."""
    return [*(mark for mark in chunk.marks if span.start < mark < span.stop), span.stop]


def _in_place(pages: Pages, chunk: Chunk, start: int) -> bool:
    """Whether its first run may overwrite the state that it starts from."""
    source = chunk.sequence.states.get(start)
    return not (source is None or start in chunk.marks or pages.shared(source))


def _fresh_states(pages: Pages, chunks: Sequence[Chunk], spans: Sequence[range]) -> list[int]:
    """All that a step needs, or none. Each may evict a checkpoint, and so unshare a state."""
    fresh: list[int] = []

    def needed() -> int:
        pairs = zip(chunks, spans, strict=True)
        return sum(len(_stops(c, span)) - _in_place(pages, c, span.start) for c, span in pairs)

    try:
        for _ in range(needed()):
            fresh.append(pages.take())
    except OutOfMemoryError:
        if len(fresh) < needed():
            pages.release(fresh)
            raise
    return fresh


def _runs(
    pages: Pages, chunks: Sequence[Chunk], spans: Sequence[range], fresh: list[int]
) -> dict[str, Array]:
    runs: list[int] = []
    sources: list[int] = []
    targets: list[int] = []
    for chunk, span in zip(chunks, spans, strict=True):
        states, start = chunk.sequence.states, span.start
        for stop in _stops(chunk, span):
            source = states.get(start)
            in_place = start == span.start and _in_place(pages, chunk, start)
            states[stop] = states.pop(start) if in_place else fresh.pop(0)
            runs += [len(sources)] * (stop - start)
            sources.append(states[stop] if source is None else source)
            targets.append(states[stop])
            start = stop
    pages.release(fresh)
    columns = {"runs": runs, "sources": sources, "targets": targets}
    return {name: np.array(column, np.int32) for name, column in columns.items()}
