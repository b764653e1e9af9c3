"""What the choice of kernels depends on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Features:
    threads: int
    """In every work group: a power of two."""
    local_bytes: int
    units: int
    language: str
    """The newest OpenCL C that it compiles, which the variants may need. The rest use 1.2."""
    subgroups: bool
    halves: bool
    dots: bool

    def __str__(self) -> str:
        variants = {"sub-groups": self.subgroups, "fp16": self.halves, "integer dots": self.dots}
        return ", ".join(name for name, used in variants.items() if used) or "baseline kernels"
