"""The engine loop. Every way to generate drives this one."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Sequence

import numpy as np

from ferrule.engine.cache import cache_layout
from ferrule.engine.graphs import MAX_ACTIVE
from ferrule.engine.options import LoadOptions
from ferrule.engine.pooling import Pooling
from ferrule.engine.request import Request
from ferrule.engine.results import Piece, Result
from ferrule.engine.runner import MAX_OUTPUTS, Chunk, Runner, Tokens
from ferrule.errors import ContextError, InputError, OutOfMemoryError
from ferrule.ir import Array
from ferrule.nn import Encoder, Network
from ferrule.scheduler import Guard, Scheduler


class Engine:
    """A step holds the guard and nothing else does, so threads and streams take turns by steps."""

    def __init__(self, network: Encoder, scheduler: Scheduler, options: LoadOptions) -> None:
        layout = cache_layout(network, options)
        self.context = layout.context
        self.vocabulary = network.vocabulary
        self.causal = isinstance(network, Network)
        self._chunk = layout.chunk
        self._runner = Runner(network, scheduler, layout)
        self.scheduler = scheduler
        self.guard = Guard("model", self._runner.close)
        weakref.finalize(self, self.guard.close).atexit = False

    def check(self) -> None:
        """Fails now if any step would: the model is closed, or a device is lost."""
        self.guard.check()
        self.scheduler.check()

    def check_ids(self, ids: Iterable[object], what: str) -> list[int]:
        checked = []
        for token in ids:
            if not isinstance(token, int | np.integer) or isinstance(token, bool):
                raise InputError(f"{what} has {token!r:.40}, which is not a token id.")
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
                "Shorten it, or load the model with a larger context."
            )
        if not len(prompt):
            raise InputError("The prompt is empty: the model needs at least one token.")
        return self.check_ids(prompt, "The prompt")

    def logits(self, ids: list[int]) -> Array:
        sequence, length = Tokens(ids), min(self._chunk, MAX_OUTPUTS)
        logits = np.empty((len(ids), self.vocabulary), np.float32)
        try:
            for rows in np.split(logits, range(length, len(ids), length)):
                rows[:] = self.guard.call(
                    self._runner.step, [Chunk(sequence, len(rows), len(rows))]
                )
        finally:
            self._runner.release(sequence)
        return logits

    def pooled(self, texts: Sequence[list[int]], pool: Pooling) -> list[Array]:
        """`pool` of each text's features. Short texts share a step, as many as memory allows."""
        vectors: list[Array] = []
        most = MAX_ACTIVE
        while len(vectors) < len(texts):
            batch = texts[len(vectors) : len(vectors) + most]
            lengths = np.cumsum([len(ids) for ids in batch])
            count = max(1, int(np.searchsorted(lengths, self._chunk, "right")))
            try:
                vectors += self._pooled([Tokens(ids) for ids in batch[:count]], pool)
            except OutOfMemoryError:
                if not (most := count // 2):
                    raise
        return vectors

    def _pooled(self, sequences: Sequence[Tokens], pool: Pooling) -> list[Array]:
        """Of texts that fit in one step together, or of a longer one."""
        first = sequences[0]
        vectors: list[Array] = []
        try:
            while first.cached < len(first.ids):
                chunks = [Chunk(s, min(len(s.ids) - s.cached, self._chunk), 0) for s in sequences]
                rows = np.vstack([*vectors, self.guard.call(self._runner.features, chunks)])
                starts = np.cumsum([chunk.count for chunk in chunks[:-1]], dtype=int)
                vectors = [pool(own) for own in np.split(rows, starts)]
        finally:
            for sequence in sequences:
                self._runner.release(sequence)
        return vectors

    def complete(self, requests: Sequence[Request]) -> list[Result]:
        with contextlib.closing(self._steps(requests)) as steps:
            for _ in steps:
                pass
        return [request.result() for request in requests]

    def stream(self, request: Request) -> Generator[Piece, None, None]:
        shown = 0
        with contextlib.closing(self._steps([request])) as steps:
            for _ in steps:
                if not request.finish_reason and shown < len(request.pieces):
                    shown += 1
                    yield Piece(request.pieces[-1])
        yield Piece("".join(request.pieces[shown:]), request.result())

    def _steps(self, requests: Sequence[Request]) -> Generator[None, None, None]:
        """Runs the requests together, pausing after each step. If memory runs out, half as many
        go on, and read their tokens again, since a failed step may have changed their states."""
        waiting = deque(request for request in requests if not request.finish_reason)
        active: list[Request] = []
        most = MAX_ACTIVE
        try:
            while waiting or active:
                while waiting and len(active) < most:
                    active.append(waiting.popleft())
                try:
                    self._step(active)
                except OutOfMemoryError:
                    if not (most := len(active) // 2):
                        raise
                    while active:
                        self._runner.release(active[-1].sequence)
                        waiting.appendleft(active.pop())
                for request in active:
                    if request.finish_reason:
                        self._runner.release(request.sequence)
                active = [request for request in active if not request.finish_reason]
                yield
        finally:
            for request in active:
                self._runner.release(request.sequence)

    def _step(self, active: Sequence[Request]) -> None:
        """Requests come in order of arrival, so the ones that decode go first, and prompts fill
        what room is left."""
        started, room = time.perf_counter(), self._chunk
        batch: list[tuple[Request, bool]] = []
        chunks, select = [], True
        for request in active:
            if not room:
                break
            count = min(request.pending, room)
            room -= count
            samples = count == request.pending
            select &= request.sampler.takes_candidates or not samples
            chunks.append(Chunk(request.sequence, count, int(samples)))
            batch.append((request, request.decoding))
        outputs, row = self.guard.call(self._runner.run, chunks, select), 0
        for request, _ in batch:
            if not request.pending:
                ids = outputs["ids"][row] if "ids" in outputs else None
                request.advance(outputs["logits"][row], ids)
                row += 1
        seconds = time.perf_counter() - started
        for request, decoding in batch:
            if decoding:
                request.decode_seconds += seconds
            else:
                request.prompt_seconds += seconds
