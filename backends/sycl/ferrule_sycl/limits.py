"""What the rules need to know of a device."""

from __future__ import annotations

from dataclasses import dataclass

LANES = 16
"""In a sub-group, as `kernels/prelude.hpp` asks of every kernel."""

_ENOUGH_THREADS = 128
_SUB_GROUPS_PER_UNIT = 8
"""An Intel GPU's compute unit is a vector engine, with seven or eight hardware threads."""


@dataclass(frozen=True)
class Limits:
    work_group: int
    local_bytes: int
    compute_units: int
    gpu: bool
    """Whether to use packed dot products, and to keep several loads in flight. A CPU device
    emulates the first slowly, and runs ahead of its loads by itself."""

    @property
    def threads(self) -> int:
        """In each work group: a power of two, and at least one sub-group."""
        return min(_ENOUGH_THREADS, 1 << self.work_group.bit_length() - 1)

    @property
    def sub_groups(self) -> int:
        """In each work group."""
        return self.threads // LANES

    @property
    def resident(self) -> int:
        """How many sub-groups the device runs at once."""
        return self.compute_units * _SUB_GROUPS_PER_UNIT
