"""The method that the benchmarks share, and the form of their tables."""

from __future__ import annotations

import multiprocessing
import statistics
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ferrule.scheduler import registry

T = TypeVar("T")
Speeds = dict[str, float]


def in_turns(sides: Iterable[str], measure: Callable[[str], T], rounds: int) -> dict[str, list[T]]:
    """Every other round runs backwards, so that drift reaches all sides alike."""
    order = list(sides)
    samples: dict[str, list[T]] = {side: [] for side in order}
    for _ in range(rounds):
        for side in order:
            samples[side].append(measure(side))
        order.reverse()
    return samples


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(function, arguments)


def cpu_name() -> str:
    return registry.installed().select("cpu").name


def spread(values: list[float], digits: int) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def mean(samples: Iterable[list[float]]) -> float:
    return statistics.geometric_mean(map(statistics.median, samples))


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
