"""A small model with the target's vocabulary drafts for it, from a cache of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ferrule.engine.cache import CacheLayout
from ferrule.engine.drafting.drafter import Ask, Drafter, Track
from ferrule.engine.graphs import can_select, step_graph
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Chunk, PagedCache, Tokens
from ferrule.engine.runner import Runner, plan_keys
from ferrule.ir import Array, Graph
from ferrule.nn import Network
from ferrule.scheduler import Scheduler
from ferrule.weights import Checkpoint

_USUAL = 3


@dataclass(eq=False)
class _Track(Track):
    start: int = 0
    guesses: list[int] = field(default_factory=list)
    """The tokens of its last draft that are in its cache, from position `start` on."""


class SmallModel(Drafter):
    def __init__(
        self, options: LoadOptions, checkpoint: Checkpoint, network: Network, vocabulary: int
    ) -> None:
        """`vocabulary` is the target's, which may be padded otherwise."""
        super().__init__(options, _USUAL)
        self.checkpoint = checkpoint
        self._network: Network | None = network
        self._shared = min(vocabulary, network.vocabulary)
        self._runner: Runner | None = None

    def graphs(self, layout: CacheLayout, scheduler: Scheduler | None = None) -> list[Graph]:
        network = self._network
        assert network
        return [
            step_graph(network, layout, tokens, rows, selects)
            for tokens, rows, selects in plan_keys(layout.chunk)[: None if scheduler else 1]
            if not selects or (scheduler and can_select(network, layout, scheduler, rows))
        ]

    def start(self, scheduler: Scheduler, layout: CacheLayout) -> None:
        assert self._network
        self.cache = PagedCache(scheduler, layout)
        self._runner = Runner(self._network, self.cache)
        self._runner.prepare(2, 1)

    def close(self) -> None:
        super().close()
        self._network = self._runner = None

    def follow(self, sequence: Tokens) -> Track:
        return _Track(sequence)

    def observe(self, track: Track, span: range, features: Array | None) -> None:
        assert isinstance(track, _Track) and self.cache
        if track.guesses:
            # The last token is left for the next draft to read, which needs its logits.
            pairs = zip(track.guesses, track.sequence.ids[track.start : -1], strict=False)
            right = [guess == token for guess, token in pairs]
            self.cache.rewind(track.sequence, track.start + [*right, False].index(False))
            track.guesses = []

    def settle(self, tracks: Sequence[tuple[Track, int, Sequence[int]]]) -> None:
        assert self._runner
        for track, length, marks in tracks:
            sequence = track.sequence
            while (count := min(length - sequence.cached, self._runner.cache.layout.chunk)) > 0:
                self._runner.run([self._chunk(sequence, count, 0, marks)], select=True)

    def draft(self, asks: Sequence[Ask]) -> None:
        assert self._runner
        if sum(_behind(ask) for ask in asks) > self._runner.cache.layout.chunk:
            self.settle([(ask.track, len(ask.track.sequence.ids) - 1, ()) for ask in asks])
        chunks = [self._chunk(ask.track.sequence, _behind(ask), 1) for ask in asks]
        while asks:
            outputs = self._runner.run(chunks, select=all(ask.greedy for ask in asks))
            going = [ask for row, ask in enumerate(asks) if self._extend(ask, outputs, row)]
            asks, chunks = going, []
            for ask in asks:
                track, sequence = ask.track, ask.track.sequence
                assert isinstance(track, _Track)
                track.start, track.guesses = len(sequence.ids), ask.tokens[:]
                chunks.append(Chunk(sequence, 1, 1, ask.tokens[-1:], [sequence.cached]))

    def _extend(self, ask: Ask, outputs: dict[str, Array], row: int) -> bool:
        if "ids" not in outputs:
            return ask.extend(outputs["logits"][row, : self._shared])
        known = outputs["ids"][row] < self._shared
        return bool(known.any()) and ask.extend(
            outputs["logits"][row, known], outputs["ids"][row, known]
        )

    def _chunk(
        self, sequence: Tokens, count: int, outputs: int, marks: Sequence[int] = ()
    ) -> Chunk:
        ids = sequence.ids[sequence.cached : sequence.cached + count]
        return Chunk(sequence, count, outputs, [t if t < self._shared else 0 for t in ids], marks)


def _behind(ask: Ask) -> int:
    return len(ask.track.sequence.ids) - ask.track.sequence.cached
