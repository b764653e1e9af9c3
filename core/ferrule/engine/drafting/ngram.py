"""Drafters with no model: what followed these last few tokens before is likely to again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ferrule.engine.drafting.drafter import Ask, Drafter, Track
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Tokens
from ferrule.ir import Array
from ferrule.plugin import FEW_TOKENS

_USUAL = FEW_TOKENS - 1
"""With the token before it, such a draft fills the plan for a few tokens."""

_KEY = 3
_PLACES = 8
_LONGEST = 64


@dataclass(eq=False)
class _Index(Track):
    length: int = _KEY
    places: dict[tuple[int, ...], list[int]] = field(default_factory=dict)
    """The latest positions that came after each run of `_KEY` tokens."""


class Lookup(Drafter):
    """Copies from the place in the sequence itself that matches its end for longest."""

    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options, _USUAL)

    def follow(self, sequence: Tokens) -> Track:
        return _Index(sequence)

    def draft(self, asks: Sequence[Ask]) -> None:
        for ask in asks:
            index, ids = ask.track, ask.track.sequence.ids
            assert isinstance(index, _Index)
            for at in range(index.length, len(ids)):
                places = index.places.setdefault(tuple(ids[at - _KEY : at]), [])
                places[:] = at, *places[: _PLACES - 1]
                index.length = at + 1
            if places := index.places.get(tuple(ids[-_KEY:]), []):
                start = max(places, key=lambda at: _agreement(ids, at))
                # A copy that reaches the end goes on into itself.
                ask.tokens += [ids[start + at % (len(ids) - start)] for at in range(ask.length)]


def _agreement(ids: Sequence[int], end: int) -> int:
    """How many tokens before `end` are those that end the sequence."""
    most = min(end, _LONGEST)
    return next((n for n in range(_KEY, most) if ids[end - 1 - n] != ids[-1 - n]), most)


_MATCH = 24
_ENTRIES = 4 << 20
_FACTOR = 6364136223846793005
_OLDEST = pow(_FACTOR, _MATCH, _ENTRIES)
_MISSES = 5


@dataclass(eq=False)
class _Window(Track):
    length: int = 0
    digest: int = 0
    """Of the `_MATCH` tokens before `length`."""
    draft: Sequence[int] = ()
    misses: int = 0


class SharedTable(Drafter):
    """One table for all sequences, from a hash of 24 tokens to the token that last followed them.
    It is emptied when it is a quarter full, or keeps being wrong."""

    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options, _USUAL)
        self._clear()

    def follow(self, sequence: Tokens) -> Track:
        if self._used > _ENTRIES // 4:
            self._clear()
        return _Window(sequence)

    def observe(self, track: Track, span: range, features: Array | None) -> None:
        assert isinstance(track, _Window)
        ids, table = track.sequence.ids, self._table
        if track.draft:
            accepted = len(ids) - track.length - 1
            track.misses = track.misses + 1 if 4 * accepted < len(track.draft) else 0
            track.draft = ()
        if track.misses == _MISSES:
            self._clear()
            track.misses, table = 0, self._table
        for at in range(track.length, len(ids)):
            if at >= _MATCH:
                self._used += not table[track.digest]
                table[track.digest] = ids[at] + 1
            track.digest = _rolled(track.digest, ids[at], ids[at - _MATCH] if at >= _MATCH else 0)
        track.length = len(ids)

    def draft(self, asks: Sequence[Ask]) -> None:
        for ask in asks:
            track = ask.track
            assert isinstance(track, _Window)
            digest, recent = track.digest, track.sequence.ids[-_MATCH:]
            while len(recent) - _MATCH in range(ask.length) and (entry := self._table[digest]):
                recent.append(entry - 1)
                digest = _rolled(digest, recent[-1], recent[-1 - _MATCH])
            ask.tokens += recent[_MATCH:]
            track.draft = ask.tokens if len(ask.tokens) >= ask.n_min else ()

    def _clear(self) -> None:
        self._table = np.zeros(_ENTRIES, np.int32).data
        """Each token plus one, so that the pages of an empty table are never touched."""
        self._used = 0


def _rolled(digest: int, newest: int, oldest: int) -> int:
    return (digest * _FACTOR + newest - oldest * _OLDEST) % _ENTRIES
