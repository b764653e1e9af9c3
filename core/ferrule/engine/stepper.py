"""One step of a batch: drafts, the run, the verdicts, and what is kept."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.engine.cache import PAGE_SIZE
from ferrule.engine.drafting.drafter import NO_DRAFT, Draft, Drafter
from ferrule.engine.drafting.governor import Governor
from ferrule.engine.gallery import Gallery
from ferrule.engine.paged import Chunk
from ferrule.engine.pictured import Encoding
from ferrule.engine.request import Request
from ferrule.engine.runner import MAX_OUTPUTS, Runner
from ferrule.engine.seat import Seat, Seats
from ferrule.errors import FerruleError, InputError, ModelError, OutOfMemoryError
from ferrule.ir import Array

_Waiting = tuple[Request, Encoding]


@dataclass(slots=True)
class _Part:
    """A request's share of a step."""

    request: Request
    seat: Seat
    start: int
    chunk: Chunk
    decoding: bool
    draft: Draft = NO_DRAFT

    def fills(self, stop: int) -> bool:
        """Whether a page ends between its start and that length."""
        return stop // PAGE_SIZE > self.start // PAGE_SIZE


class Stepper:
    def __init__(
        self,
        runner: Runner,
        seats: Seats,
        drafter: Drafter,
        governor: Governor,
        gallery: Gallery | None = None,
    ) -> None:
        self._gallery = gallery
        self._owed = 0.0
        """The seconds that steps are due before the next run of the projector."""
        self._runner = runner
        self._cache = runner.cache
        self._seats = seats
        self._drafter = drafter
        self._governor = governor

    def step(self, batch: Sequence[Request]) -> None:
        """Of as many as there is room for, in order. Or else one run of the projector, which
        gets half of the time while there is other work."""
        started, plans = time.perf_counter(), self._cache.scheduler.compiled
        parts, waiting = self._parts(batch)
        if waiting and (self._owed <= 0 or not parts):
            return self._encode(*waiting)
        if not parts:
            return
        # A prompt keeps the device busy as it is, and would spoil the governor's timings.
        governed = bool(self._drafter.n_max) and all(part.decoding for part in parts)
        plain = all(part.chunk.count == 1 for part in parts)
        if self._drafter.n_max and self._governor.allows(len(parts) if governed else 0):
            self._draft(parts)
        drafted = time.perf_counter()
        select = True
        for part in parts:
            select &= self._mark(part)
        outputs = self._run(parts, select)
        accepted = self._commit(parts, outputs)
        if governed and plans == self._cache.scheduler.compiled:
            plain &= not any(part.draft.tokens for part in parts)
            seconds = drafted - started, time.perf_counter() - drafted
            self._governor.record(len(parts), *seconds, None if plain else accepted)
        self._keep(parts)
        spent = time.perf_counter() - started
        self._owed -= spent
        for part in parts:
            part.request.spend(spent, part.decoding)

    def _encode(self, request: Request, encoding: Encoding) -> None:
        assert self._gallery
        started = time.perf_counter()
        try:
            self._gallery.advance(encoding)
        except OutOfMemoryError:
            raise
        except FerruleError as error:
            request.error = error
        except MemoryError:
            request.error = OutOfMemoryError("The host has no memory to resize a picture in.")
        self._owed = time.perf_counter() - started
        request.spend(self._owed, decoding=False)

    def _parts(self, batch: Sequence[Request]) -> tuple[list[_Part], _Waiting | None]:
        """Only the last may have more to read, as a plan counts on. Also the first request that
        cannot go on until a picture is encoded."""
        parts, room, rows = [], self._cache.layout.chunk, MAX_OUTPUTS
        waiting = None
        for request in batch:
            if not request.seat:
                most = request.reusable if request.recalls else 0
                request.sit(self._seats.take(request.ids, most, request.conditions))
                self._governor.restart()
                for first in request.conditions.pictures.pictures:
                    assert self._gallery
                    self._gallery.keep(first.encoding)
            assert request.seat
            sequence = request.seat.sequence
            unwanted = request.reusable - sequence.cached
            count = min(len(sequence.ids) - sequence.cached, room, unwanted + rows)
            parted = None
            if pictures := request.conditions.pictures:
                if encoding := pictures.unready(sequence.cached, sequence.cached + count):
                    waiting = waiting or (request, encoding)
                    continue
                parted = pictures.parted(sequence.cached + count)
                if parted and (count := parted.start - sequence.cached) <= 0:
                    continue
            chunk = Chunk(sequence, count, max(count - unwanted, 0))
            parts.append(_Part(request, request.seat, sequence.cached, chunk, request.decoding))
            room, rows = room - count, rows - chunk.outputs
            if parted or not (room and rows):
                break
        return parts, waiting

    def _draft(self, parts: Sequence[_Part]) -> None:
        room = min(
            self._cache.layout.chunk - sum(part.chunk.count for part in parts),
            MAX_OUTPUTS - sum(part.chunk.outputs for part in parts),
        )
        drafter, asks = self._drafter, {}
        able = [part for part in parts if part.decoding and not part.request.frugal]
        for index, part in enumerate(able):
            most = min(part.request.remaining - 1, -(-room // (len(able) - index)))
            length = min(self._governor.length(part.seat.reach), most)
            if length >= max(drafter.n_min, 1):
                asks[index] = drafter.ask(part.seat.track, length, part.request.sampler)
                room -= length
        if asks:
            for index in asks:
                able[index].seat.busy = bool(drafter.cache)
            drafter.draft([*asks.values()])
        for index, ask in asks.items():
            part = able[index]
            if len(ask.tokens) >= max(drafter.n_min, 1):
                part.draft, chunk = Draft(ask.tokens, ask.odds), part.chunk
                chunk.tokens = chunk.sequence.ids[part.start :] + ask.tokens
                chunk.count, chunk.outputs = len(chunk.tokens), 1 + len(ask.tokens)

    def _mark(self, part: _Part) -> bool:
        """Says where its recurrent states are kept, and gives whether candidates will do."""
        seat, chunk, request = part.seat, part.chunk, part.request
        stop = part.start + chunk.count
        if part.fills(stop) and not request.frugal:
            chunk.marks = seat.marks = self._seats.prefixes.marks(seat.lease, part.start, stop)
        if part.draft.tokens:
            # A draft that fails past the last snapshot goes back to that, and reads the rest again.
            snapshots = range(len(request.ids), stop)[: self._cache.layout.snapshots]
            chunk.marks = sorted({*chunk.marks, *snapshots})
        return not chunk.outputs or request.takes_candidates(bool(part.draft.tokens))

    def _run(self, parts: Sequence[_Part], select: bool) -> dict[str, Array]:
        idle = [part.seat for part in parts if not part.seat.busy]
        for seat in idle:
            seat.busy = True
        try:
            return self._runner.run([part.chunk for part in parts], select)
        except OutOfMemoryError:  # It has cached nothing.
            for seat in idle:
                seat.busy, seat.marks = False, ()
            raise

    def _commit(self, parts: Sequence[_Part], outputs: dict[str, Array]) -> int:
        """Gives how many drafted tokens were accepted."""
        logits, ids, tapped = outputs["logits"], outputs.get("ids"), outputs.get("tapped")
        row = first = total = 0
        for part in parts:
            request, seat, chunk, drafted = part.request, part.seat, part.chunk, part.draft.tokens
            rows, valid = slice(row, row + chunk.outputs), chunk.count - len(drafted)
            if chunk.outputs:
                try:
                    accepted = request.advance(
                        logits[rows], None if ids is None else ids[rows], part.draft
                    )
                except (InputError, ModelError) as error:
                    request.error, accepted = error, 0
                total += accepted
                valid = min(valid + accepted, len(request.ids) - part.start)
                if drafted:
                    self._cache.rewind(seat.sequence, part.start + valid)
                    seat.reach = self._governor.next_length(seat.reach, len(drafted), accepted)
            if self._drafter.n_max:
                features = None if tapped is None else tapped[first : first + valid]
                self._drafter.observe(seat.track, range(part.start, part.start + valid), features)
            row, first = rows.stop, first + chunk.count
        return total

    def _keep(self, parts: Sequence[_Part]) -> None:
        filled = [part.seat for part in parts if part.fills(part.seat.sequence.cached)]
        if filled:
            self._drafter.settle([(s.track, s.sequence.cached, s.marks) for s in filled])
        for seat in filled:
            self._seats.keep(seat)
        for part in parts:
            self._seats.unmark(part.seat)
            part.seat.busy, part.seat.marks = False, ()
