"""What the choice of shaders depends on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Features:
    subgroup: int
    """Its size, or 0 unless subgroups are full, of one known size, and can shuffle."""
    pinned: bool
    """Whether pipelines must ask for that size, because the device has several."""
    cores: tuple[int, int, int] | None
    """M, N and K of a cooperative matrix product of halves with f32 sums. It needs subgroups."""
    window: int
    """The bytes that one descriptor can reach, as a power of two."""
