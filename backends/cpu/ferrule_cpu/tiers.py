"""The instruction sets that the kernels are built for, and the choice among them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ferrule_cpu import _native


@dataclass(frozen=True)
class Tier:
    name: str
    features: frozenset[str]
    """Every extension that CMakeLists.txt lets the compiler use for it."""

    @property
    def library(self) -> Path:
        return Path(_native.__file__).with_name(f"kernels_{self.name}.so")


_AVX2 = frozenset({"avx2", "fma", "f16c"})

TIERS = (
    Tier("avx512", _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}),
    Tier("avx2", _AVX2),
    Tier("portable", frozenset()),
)


def usable(features: Collection[str] | None = None) -> list[Tier]:
    """The tiers that a CPU with these features (by default, this one) can run, fastest first."""
    present = set(_native.features() if features is None else features)
    return [tier for tier in TIERS if tier.features <= present]
