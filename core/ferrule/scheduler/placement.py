"""What runs where, and why anything does not run as it was written."""

from __future__ import annotations

from collections.abc import Mapping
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
    """Primitives that the device declined, which run on the host."""
    decomposed: tuple[Remark, ...]
    """Nodes that the device runs as simpler ops, or on decoded weights."""
