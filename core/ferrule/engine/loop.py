"""The engine. Every way to generate drives its one loop."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from ferrule.engine.adapted import roster_of
from ferrule.engine.batcher import Batcher
from ferrule.engine.cache import cache_layout
from ferrule.engine.conditions import PLAIN, Conditions
from ferrule.engine.drafting.drafter import Drafter
from ferrule.engine.drafting.governor import Governor
from ferrule.engine.gallery import Gallery
from ferrule.engine.graphs import MAX_ACTIVE
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Chunk, PagedCache, Tokens
from ferrule.engine.pictured import Stretches
from ferrule.engine.pooling import Pooling
from ferrule.engine.projectors import Sight
from ferrule.engine.request import Request
from ferrule.engine.results import Piece, Result
from ferrule.engine.runner import MAX_OUTPUTS, Runner
from ferrule.engine.seat import Seats
from ferrule.engine.stepper import Stepper
from ferrule.engine.turns import Turns
from ferrule.errors import ContextError, InputError, OutOfMemoryError
from ferrule.ir import Array
from ferrule.nn import Encoder, Network
from ferrule.plugin import DeviceInfo
from ferrule.scheduler import Guard, Scheduler

T = TypeVar("T")


class Engine:
    def __init__(
        self,
        network: Encoder,
        drafter: Drafter,
        scheduler: Scheduler,
        options: LoadOptions,
        seeing: tuple[Sight, DeviceInfo] | None = None,
    ) -> None:
        layout = cache_layout(network, options, drafter.n_max, seeing[0].width if seeing else 0)
        self.context = layout.context
        self.vocabulary = network.vocabulary
        self.causal = isinstance(network, Network)
        self.scheduler = scheduler
        self.options = options
        self.drafter = drafter
        self.roster = roster_of(network)
        self._chunk = layout.chunk
        self._runner = runner = Runner(network, PagedCache(scheduler, layout), drafter.tap)
        if drafter.n_max:
            runner.prepare(2, 2)
        drafter.start(scheduler, drafter.layout(layout))
        self.gallery = seeing and Gallery(seeing[0], scheduler, seeing[1], options.prefix_cache)
        self.seats = Seats(runner.cache, drafter, options.prefix_cache)
        governor = Governor(drafter.n_min, drafter.n_max, options.back_off)
        self.batcher = Batcher(
            Stepper(runner, self.seats, drafter, governor, self.gallery), self.seats, layout.chunk
        )
        self.guard = Guard("model", partial(_close, scheduler, runner, drafter, self.gallery))
        self.turns = Turns(self.guard)
        weakref.finalize(self, self.guard.close).atexit = False

    def check(self) -> None:
        """Fails now if any step would: the model is closed, or a device is lost."""
        self.guard.check()
        self.scheduler.check()

    def check_ids(self, ids: Iterable[object], what: str) -> list[int]:
        checked = []
        for token in ids:
            if not isinstance(token, int | np.integer) or isinstance(token, bool):
                hint = " Messages go to chat()." * isinstance(token, Mapping)
                raise InputError(f"{what} has {token!r:.40}, which is not a token id.{hint}")
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"{what} has token id {token}, outside this model's 0 to {self.vocabulary - 1}."
                )
            checked.append(int(token))
        return checked

    def check_prompt(self, prompt: object) -> list[int]:
        listed = isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes | bytearray)
        if not (listed or (isinstance(prompt, np.ndarray) and prompt.ndim == 1)):
            raise InputError(f"Expected a list of token ids, not {type(prompt).__name__}.")
        assert isinstance(prompt, Sequence | np.ndarray)
        if len(prompt) > self.context:
            raise ContextError(
                f"The prompt has {len(prompt):,} tokens and the context holds {self.context:,}. "
                "Shorten it, or load the model with a larger context.",
                len(prompt),
                self.context,
            )
        if not len(prompt):
            raise InputError("The prompt is empty: the model needs at least one token.")
        return self.check_ids(prompt, "The prompt")

    def logits(self, ids: list[int], conditions: Conditions = PLAIN) -> Array:
        self.encode(conditions.pictures)
        return self._with_room(partial(self._logits, ids, conditions))

    def encode(self, pictures: Stretches) -> None:
        """For work that is no request's. It takes a turn for each run."""
        for first in pictures.pictures:
            while first.encoding.rows is None:
                assert self.gallery
                self._with_room(partial(self.turns.call, self.gallery.advance, first.encoding))

    def pooled(
        self, texts: Sequence[list[int]], pool: Pooling, conditions: Conditions = PLAIN
    ) -> list[Array]:
        """`pool` of each text's features. Short texts share a step, as many as memory allows."""
        vectors: list[Array] = []
        most = MAX_ACTIVE
        while len(vectors) < len(texts):
            batch = texts[len(vectors) : len(vectors) + most]
            lengths = np.cumsum([len(ids) for ids in batch])
            count = max(1, int(np.searchsorted(lengths, self._chunk, "right")))
            try:
                vectors += self._with_room(partial(self._pooled, batch[:count], pool, conditions))
            except OutOfMemoryError:
                if not (most := count // 2):
                    raise
        return vectors

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        """If one fails, so do all."""
        left = list(reversed(requests))

        def settled() -> bool:
            return bool(left[-1].done or left[-1].error)

        try:
            self.submit(requests)
            while left:
                while not settled():
                    self.turns.unless(settled, self.batcher.step)
                if error := left.pop().error:
                    raise error
        finally:
            for request in left:
                request.cancelled = True
        return [request.result() for request in requests]

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        def ready() -> bool:
            return request.ready or request.cancelled

        request.streams = True
        try:
            self.submit([request])
            while True:
                while not ready():
                    self.turns.unless(ready, self.batcher.step)
                if request.cancelled:
                    return
                if request.error and not request.cuts:
                    raise request.error
                yield (piece := request.piece())
                if piece.result:
                    return
        finally:
            request.cancelled = True

    def submit(self, requests: Sequence[Request]) -> None:
        caller = object()
        for request in requests:
            request.caller = caller
        if running := [request for request in requests if not request.done]:
            self.batcher.submit(running)

    def _logits(self, ids: list[int], conditions: Conditions) -> Array:
        sequence, length = Tokens(ids, conditions=conditions), min(self._chunk, MAX_OUTPUTS)
        logits = np.empty((len(ids), self.vocabulary), np.float32)
        try:
            while (start := sequence.cached) < len(ids):
                stop = min(start + length, len(ids))
                if parted := conditions.pictures.parted(stop):
                    stop = parted.start if parted.start > start else parted.stop
                # Rows that see each other both ways may be more than a step has logits for.
                for first in range(start, stop, length):
                    if first > start:
                        self.turns.call(self._runner.cache.rewind, sequence, start)
                    last = min(first + length, stop)
                    chunk = Chunk(sequence, stop - start, last - first, spare=stop - last)
                    logits[first:last] = self.turns.call(self._runner.run, [chunk])["logits"]
        finally:
            self._runner.cache.drop(sequence)
        return logits

    def _pooled(
        self, texts: Sequence[list[int]], pool: Pooling, conditions: Conditions
    ) -> list[Array]:
        """Of texts that fit in one step together, or of a longer one."""
        sequences, whole = [Tokens(ids, conditions=conditions) for ids in texts], not self.causal
        vectors: list[Array] = []
        try:
            while sequences[0].cached < len(texts[0]):
                chunks = [
                    Chunk(s, min(len(s.ids) - s.cached, self._chunk), 0, whole=whole)
                    for s in sequences
                ]
                rows = np.vstack([*vectors, self.turns.call(self._runner.features, chunks)])
                starts = np.cumsum([chunk.count for chunk in chunks[:-1]], dtype=int)
                vectors = [pool(own) for own in np.split(rows, starts)]
        finally:
            for sequence in sequences:
                self._runner.cache.drop(sequence)
        return vectors

    def _with_room(self, work: Callable[[], T]) -> T:
        """For work that is no request's. Earlier work may have left more than a fit counted on."""
        try:
            return work()
        except OutOfMemoryError:
            self.turns.call(self.batcher.sweep)
            if not self.turns.call(self.seats.give_back):
                raise
        return work()


def _close(scheduler: Scheduler, runner: Runner, drafter: Drafter, gallery: Gallery | None) -> None:
    try:
        scheduler.close()
    finally:
        runner.close()
        drafter.close()
        if gallery:
            gallery.close()
