"""A case, the two ways in which it can end early, and families of cases over parameters."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule import ir

if TYPE_CHECKING:
    from ferrule.conformance.target import Target
    from ferrule.conformance.trial import Trial

RARE_TYPES = (
    *(ir.Q2_K, ir.Q3_K, ir.IQ4_XS, ir.IQ3_S, ir.IQ3_XXS, ir.IQ2_S, ir.IQ2_XS, ir.IQ2_XXS),
    *(ir.IQ1_S, ir.IQ1_M, ir.TQ1_0, ir.TQ2_0, ir.MXFP4, ir.NVFP4),
)
"""The default selection has few cases of each. They differ from the rest only in their decoding."""

FINE_CACHES = ir.F32, ir.F16, ir.Q8_0
"""The cache types but q4_0, of which the default selection has fewer cases, for the same reason."""


class Mismatch(Exception):
    """The backend broke the contract, or gave a wrong value."""


class Unsupported(Exception):
    """The device declines something that the case cannot do without."""


def expect(condition: object, message: str) -> None:
    """Unlike `assert`, it still checks under `python -O`."""
    if not condition:
        raise Mismatch(message)


@dataclass(frozen=True)
class Case:
    name: str
    """`level/subject/parameters`. It seeds the case's values."""
    check: Callable[[Target], None]
    default: bool = True
    """Whether it runs without `full`."""


@dataclass(frozen=True)
class Family:
    """One trial for each combination of the values of `axes`."""

    name: str
    build: Callable[..., Trial]
    """Takes a random generator, then a value of each axis by its name."""
    axes: Mapping[str, Sequence[Any]]
    rare: tuple[Any, ...] | None = None
    """With these values of the later axes, the default selection has `RARE_TYPES` on the first."""
    picks: Sequence[tuple[Any, ...]] | None = None
    """The default selection, where a pairwise one would cost too much."""

    def cases(self) -> Iterator[Case]:
        selection = self._covering() if self.picks is None else self.picks
        for choice in itertools.product(*self.axes.values()):
            chosen = dict(zip(self.axes, choice, strict=True))
            labels = "-".join(itertools.starmap(_label, chosen.items()))
            name = f"{self.name}/{labels}" if labels else self.name
            yield Case(name, self._check(name, chosen), choice in selection)

    def _covering(self) -> list[tuple[Any, ...]]:
        usual = [[x for x in values if x not in RARE_TYPES] for values in self.axes.values()]
        covering = [
            tuple(values[i] for values, i in zip(usual, places, strict=True))
            for places in pairwise([len(values) for values in usual])
        ]
        if self.rare is not None:
            covering += ((dtype, *self.rare) for dtype in RARE_TYPES)
        return covering

    def _check(self, name: str, chosen: Mapping[str, Any]) -> Callable[[Target], None]:
        return lambda target: self.build(seeded(name), **chosen).check(target)


def seeded(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def pairwise(sizes: Sequence[int]) -> set[tuple[int, ...]]:
    """Few combinations of indices, among which each value of an axis meets each of every other."""
    combinations = list(itertools.product(*map(range, sizes)))
    if len(sizes) <= 2:
        return set(combinations)
    missing = {c: set(itertools.combinations(enumerate(c), 2)) for c in combinations}
    chosen = set()
    while missing:
        best = max(missing, key=lambda c: len(missing[c]))
        chosen.add(best)
        covered = missing[best]
        missing = {c: rest for c, pairs in missing.items() if (rest := pairs - covered)}
    return chosen


def _label(key: str, value: object) -> str:
    """Only what `pytest -k` and a shell both take as it is."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, bool):
        return key if value else f"not_{key}"
    return f"{key}{value}" if isinstance(value, int) else str(value)
