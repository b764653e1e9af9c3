"""Where pictures stand among a prompt's tokens, and what that makes of a step's inputs."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ferrule.ir import Array
from ferrule.nn.vision import Rows, Run


@dataclass(eq=False)
class Encoding:
    """One picture on its way from pixels to rows. Requests that show the same one share it."""

    owner: str
    """Stands for the loaded model whose rows these are."""
    digest: str
    height: int
    width: int
    pixels: Array | None = field(default=None, repr=False)
    rows: Array | None = field(default=None, repr=False)
    runs: Sequence[Run] = field(default=(), repr=False)
    results: list[Array] = field(default_factory=list, repr=False)
    """Of the first few `runs`."""


class Stretch(NamedTuple):
    """Positions whose embeddings are a picture's rows, from row `first` on."""

    start: int
    stop: int
    shape: Rows
    encoding: Encoding
    first: int
    lag: int
    """How far M-RoPE's coordinates are behind the position at its start."""

    @property
    def lag_after(self) -> int:
        count, columns = self.shape.count, self.shape.columns
        return self.lag + (count - max(columns, -(-count // columns)) if columns else 0)


@dataclass(frozen=True)
class Stretches:
    """Those of one sequence, in order."""

    each: tuple[Stretch, ...] = ()

    @classmethod
    def of(cls, placed: Iterable[tuple[int, Rows, Encoding, int]]) -> Stretches:
        each: list[Stretch] = []
        for start, shape, encoding, first in placed:
            lag = each[-1].lag_after if each else 0
            each.append(Stretch(start, start + shape.count, shape, encoding, first, lag))
        return cls(tuple(each))

    def __bool__(self) -> bool:
        return bool(self.each)

    @property
    def pictures(self) -> list[Stretch]:
        """The first stretch of each."""
        return [stretch for stretch in self.each if not stretch.first]

    def within(self, start: int, stop: int) -> Iterator[Stretch]:
        for at in range(self._ended(start), len(self.each)):
            if self.each[at].start >= stop:
                return
            yield self.each[at]

    def has(self, position: int) -> bool:
        return any(self.within(position, position + 1))

    def unready(self, start: int, stop: int) -> Encoding | None:
        """The first picture that these positions need, and that is not encoded yet."""
        return next((x.encoding for x in self.within(start, stop) if x.encoding.rows is None), None)

    def parted(self, length: int) -> Stretch | None:
        """The rows that see each other both ways, if a step that ended there would part them."""
        inside = (x for x in self.within(length, length + 1) if x.start < length)
        return next((stretch for stretch in inside if stretch.shape.both_ways), None)

    def lag(self, position: int) -> int:
        ended = self._ended(position)
        return self.each[ended - 1].lag_after if ended else 0

    def _ended(self, position: int) -> int:
        return bisect.bisect(self.each, position, key=lambda stretch: stretch.stop)


NO_PICTURES = Stretches()


class PicturedIds(list[int]):
    """Token ids that carry their pictures. A copy has them too, and so has a sum with more ids."""

    def __init__(self, ids: Iterable[int], stretches: Stretches = NO_PICTURES) -> None:
        super().__init__(ids)
        self.stretches = stretches

    def __add__(self, more: list[int]) -> list[int]:  # type: ignore[override]
        return PicturedIds(super().__add__(more), self.stretches)

    def copy(self) -> list[int]:
        return PicturedIds(self, self.stretches)


def stretches_in(
    encoding: Encoding, layout: Sequence[str | Rows]
) -> Iterator[tuple[Rows, Encoding, int]]:
    """Each with its first row."""
    row = 0
    for part in layout:
        if isinstance(part, Rows):
            yield part, encoding, row
            row += part.count


def stretches_of(ids: object) -> Stretches:
    return ids.stretches if isinstance(ids, PicturedIds) else NO_PICTURES


def with_pictures(ids: list[int], stretches: Stretches) -> list[int]:
    return PicturedIds(ids, stretches) if stretches else ids


def picture_inputs(
    plain: dict[str, Array], parts: Iterable[tuple[Stretches, range]], width: int
) -> dict[str, Array]:
    """What a step takes besides or instead of the `plain` inputs, for these spans of sequences."""
    tokens, ends = plain["tokens"].copy(), plain["ends"].copy()
    coordinates = plain["positions"][:, None].repeat(3, axis=1)
    picked, pictured = np.zeros((2, len(tokens)), np.int32)
    rows: list[Array] = []
    row = taken = 0
    for stretches, span in parts:
        shift, row = row - span.start, row + len(span)
        if not stretches:
            continue
        coordinates[span.start + shift : row] -= stretches.lag(span.start)
        for stretch in stretches.within(span.start, span.stop):
            start, stop = max(stretch.start, span.start), min(stretch.stop, span.stop)
            here, own = slice(start + shift, stop + shift), np.arange(start, stop) - stretch.start
            assert stretch.encoding.rows is not None
            rows.append(stretch.encoding.rows[stretch.first + own])
            tokens[here], pictured[here], picked[here] = 0, 1, taken + np.arange(len(own))
            taken += len(own)
            if stretch.shape.both_ways:
                ends[here] = stop
            if columns := stretch.shape.columns:
                grid = np.stack([0 * own, *np.divmod(own, columns)], axis=1)
                coordinates[here] = stretch.start - stretch.lag + grid
                coordinates[here.stop : row] -= stretch.lag_after - stretch.lag
    return {
        "tokens": tokens,
        "window_ends": ends,
        "coordinates": coordinates,
        "pictured": pictured,
        "picked": picked,
        "pictures": np.concatenate(rows) if rows else np.zeros((1, width), np.float32),
    }
