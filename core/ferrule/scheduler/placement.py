"""What runs where, and why anything does not run as it was written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Remark:
    op: str
    reason: str
    count: int


@dataclass(frozen=True)
class Placement:
    ops: Mapping[str, int]
    """How many nodes each device runs, by device id."""
    fallbacks: tuple[Remark, ...]
    """Nodes that run on the host, since the device declined them or an op on their state."""
    decomposed: tuple[Remark, ...]
    """Nodes that the device runs as simpler ops, or on decoded weights."""


def combined(placements: Sequence[Placement]) -> Placement:
    """The first plan's counts, with the remarks that only later plans have."""
    return Placement(
        placements[0].ops if placements else {},
        _distinct(remark for placement in placements for remark in placement.fallbacks),
        _distinct(remark for placement in placements for remark in placement.decomposed),
    )


def _distinct(remarks: Iterable[Remark]) -> tuple[Remark, ...]:
    firsts: dict[tuple[str, str], Remark] = {}
    for remark in remarks:
        firsts.setdefault((remark.op, remark.reason), remark)
    return tuple(firsts.values())
