"""All that a sequence's cache depends on besides its token ids."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace

from ferrule.engine.pictured import NO_PICTURES, Stretches


@dataclass(frozen=True)
class Conditions:
    scales: tuple[float, ...] = ()
    """Of the loaded adapters, in order. With none given, they are as they were loaded."""
    stamps: tuple[tuple[int, Hashable], ...] = ()
    """Each is a position, and a value that stands for content which acts from there on. Two
    sequences share a prefix only as far as their ids and their stamps agree."""
    pictures: Stretches = NO_PICTURES

    def showing(self, pictures: Stretches) -> Conditions:
        """With these pictures, where it had none."""
        if not pictures:
            return self
        stamps = ((first.start, first.encoding.digest) for first in pictures.pictures)
        return replace(self, stamps=(*self.stamps, *stamps), pictures=pictures)

    def within(self, start: int, stop: int) -> tuple[Hashable, ...]:
        return tuple(stamp for stamp in self.stamps if start <= stamp[0] < stop)


PLAIN = Conditions()
