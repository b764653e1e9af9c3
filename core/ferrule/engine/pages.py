"""Hands out the entries of the cache's pools, and lengthens the pools when they run out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ferrule.engine.cache import PAGE_SIZE, STATES, CacheLayout, suffix, window_of
from ferrule.ir import Array
from ferrule.scheduler import Scheduler

_FIRST_PAGES = 32
_GONE = -1
"""In a sequence's list, a page that has fallen out of its window."""


class Pages:
    """For the pools that have the length `dim`. A recurrent state counts as one endless page."""

    def __init__(self, dim: str, layout: CacheLayout, scheduler: Scheduler) -> None:
        self._dim = dim
        self._window = window_of(dim)
        self._layout = layout
        self._scheduler = scheduler
        self._free: list[int] = []
        self._count = 0
        self._least = min(_FIRST_PAGES, layout.per_sequence(dim))
        self._lengthen(self._least)

    def inputs(self, held: Sequence[list[int]], spans: Sequence[range]) -> dict[str, Array]:
        """Gives each sequence room for its span of positions, and says where that is."""
        if len(self._free) == self._count:
            self._free.sort(reverse=True)  # The first go first, which leaves the most to trim.
        if self._dim == STATES.name:
            states = [self._reserve(pages, 1)[0] for pages in held]
            return {"states": np.array(states, np.int32)}
        table, slots = np.zeros((len(held), self._layout.pages_per_sequence), np.int32), []
        for row, (pages, span) in enumerate(zip(held, spans, strict=True)):
            if self._window:
                self._forget(pages, (span.start - self._window + 1) // PAGE_SIZE)
            self._reserve(pages, -(-span.stop // PAGE_SIZE))
            table[row, : len(pages)] = pages
            slots += [pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for at in span]
        end = suffix(self._window)
        return {f"page_table{end}": table, f"slots{end}": np.array(slots, np.int32)}

    def release(self, pages: Sequence[int]) -> None:
        self._free.extend([page for page in reversed(pages) if page != _GONE])

    def trim(self) -> bool:
        """Gives back the memory after the last page in use. Says whether there was any."""
        free = self._free[:]  # Another thread may add to it meanwhile.
        count = max(self._least, 1 + max({*range(self._count)}.difference(free), default=0))
        if count == self._count:
            return False
        self._free[: len(free)] = [page for page in free if page < count]
        self._count = count
        self._scheduler.shrink(self._dim, count)
        return True

    def _forget(self, pages: list[int], count: int) -> None:
        """Frees those of the first `count` that it still has."""
        for index in reversed(range(count)):
            if pages[index] == _GONE:
                break
            page, pages[index] = pages[index], _GONE
            self._free.append(page)

    def _reserve(self, pages: list[int], count: int) -> list[int]:
        while len(pages) < count:
            if not self._free:
                # These stops bound what a lone sequence takes, and what those of a fit do.
                own = self._layout.per_sequence(self._dim)
                stops = own, own * self._layout.sequences, 2 * self._count
                self._lengthen(min(stop for stop in stops if stop > self._count))
            pages.append(self._free.pop())
        return pages

    def _lengthen(self, count: int) -> None:
        self._scheduler.grow(self._dim, count)
        added, self._count = range(self._count, count), count
        self._free.extend(reversed(added))
