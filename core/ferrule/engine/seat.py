"""What a request holds of the caches while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ferrule.engine.conditions import PLAIN, Conditions
from ferrule.engine.drafting.drafter import Drafter, Track
from ferrule.engine.paged import PagedCache, Tokens
from ferrule.engine.prefixes import Lease, PrefixCache


@dataclass(eq=False)
class Seat:
    sequence: Tokens
    track: Track
    lease: Lease
    marks: Sequence[int] = ()
    """The checkpoints that the present step is to leave."""
    reach: int = 2
    """The length of its next draft."""
    replying: bool = False
    """Whether it has read its prompt, and sampled from it."""
    busy: bool = False
    """From when a step may have cached anything, until that is dealt with."""

    @property
    def broken(self) -> bool:
        """Whether a failed step has left it unfit to go on."""
        return self.busy or not self.sequence.cached


class Seats:
    """The target's cache, its drafter's, and the prefixes that are kept of both."""

    def __init__(self, cache: PagedCache, drafter: Drafter, limit: bool | int) -> None:
        self.caches = [cache, *([drafter.cache] if drafter.cache else [])]
        self.prefixes = PrefixCache(self.caches, limit, drafter.lookahead)
        self._drafter = drafter

    def take(self, ids: list[int], reusable: int, conditions: Conditions) -> Seat:
        """With as many of the first `reusable` tokens already cached as can be."""
        sequence, own = Tokens(ids, conditions=conditions), Tokens(ids)
        lease = self.prefixes.recall([sequence, own][: len(self.caches)], reusable)
        own.cached = sequence.cached
        return Seat(sequence, self._drafter.follow(own), lease)

    @contextlib.contextmanager
    def borrowed(
        self, ids: list[int], reusable: int, conditions: Conditions = PLAIN
    ) -> Iterator[Seat]:
        seat = self.take(ids, reusable, conditions)
        try:
            yield seat
        finally:
            self.leave(seat)

    def keep(self, seat: Seat) -> None:
        self.prefixes.keep(seat.lease, seat.marks)

    def unmark(self, seat: Seat) -> None:
        for cache, sequence in zip(self.caches, seat.lease.sequences, strict=True):
            cache.unmark(sequence)

    def leave(self, seat: Seat) -> None:
        for cache, sequence in zip(self.caches, seat.lease.sequences, strict=True):
            cache.release(sequence)
        self.prefixes.leave(seat.lease)

    def give_back(self) -> bool:
        """Frees all the memory that no sequence is using. Says whether there was any."""
        kept = self.prefixes.nbytes
        self.prefixes.clear()
        self.caches[0].sweep()
        trimmed = sum(pages.trim() for cache in self.caches for pages in cache.pages)
        return bool(trimmed) or self.prefixes.nbytes < kept
