"""Hands out the entries of a cache's pools, and lengthens the pools when they run out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ferrule.engine.cache import CacheLayout, holds_states, limit_of, window_of
from ferrule.errors import OutOfMemoryError
from ferrule.scheduler import Scheduler

_FIRST_PAGES = 32
GONE = -1
"""In a sequence's list, a page that has fallen out of its window."""


class Pages:
    """For the pools that have the length `dim`. A recurrent state counts as a page.

    A page may have several holders. Wherever Ctrl-C strikes, the worst that can come of it is a
    page that is never freed.
    """

    def __init__(
        self, dim: str, pools: Mapping[str, int], layout: CacheLayout, scheduler: Scheduler
    ) -> None:
        self.dim = dim
        self.pools = dict(pools)
        """The bytes of a page in each pool, by its name."""
        self.window = window_of(dim)
        self.recurrent = holds_states(dim)
        self._own = layout.per_sequence(dim)
        self.fitted = self.planned = self._own * layout.sequences
        """What a fit counts on, and the length up to which it would rather grow than evict."""
        self.evict: Callable[[Pages], bool] = lambda pages: False
        """Drops something that is only kept for later. Says whether there was anything."""
        self._scheduler = scheduler
        self._free: list[int] = []
        self._holders: list[int] = []
        self._refusal = ""
        self._least = min(_FIRST_PAGES, self._own)
        self._lengthen(self._least)

    def __len__(self) -> int:
        return len(self._holders)

    @property
    def nbytes(self) -> int:
        """Of one page."""
        return sum(self.pools.values())

    @property
    def held(self) -> int:
        return len(self) - len(self._free)

    def take(self) -> int:
        if not self.held:
            self._free.sort(reverse=True)  # The first go first, which leaves the most to trim.
        while not self._free:
            if (len(self) < self.planned and not self._refusal) or not self.evict(self):
                self._grow()
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != GONE:
                self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != GONE:
                self._holders[page] -= 1
                if not self._holders[page]:
                    self._free.append(page)

    def trim(self) -> bool:
        """Gives back the memory after the last page in use. Says whether there was any."""
        self._refusal = ""
        count = max(self._least, 1 + max({*range(len(self))}.difference(self._free), default=0))
        if count == len(self):
            return False
        self._free = [page for page in self._free if page < count]
        del self._holders[count:]
        self._scheduler.shrink(self.dim, count)
        return True

    def _grow(self) -> None:
        """Growing copies the pools, so the steps are large, and one that has failed is not tried
        again until memory is given back."""
        if self._refusal:
            raise OutOfMemoryError(self._refusal)
        count = len(self)
        # The first two stops bound what a lone sequence takes, and what those of a fit do.
        stops = self._own, self.fitted, self.planned, 2 * count
        wanted = min(stop for stop in stops if stop > count)
        for length in sorted({wanted, min(wanted, count + 1 + count // 8)}, reverse=True):
            try:
                return self._lengthen(length)
            except OutOfMemoryError as error:
                refusal = str(error)
        self._refusal = refusal

    def _lengthen(self, count: int) -> None:
        if (count := min(count, limit_of(self.dim))) == len(self):
            raise OutOfMemoryError(f"The cache can hold no more than {count:,} {self.dim}.")
        self._scheduler.grow(self.dim, count, wary=count > self.fitted)
        added = range(len(self), count)
        self._holders += [0] * len(added)
        self._free.extend(reversed(added))
