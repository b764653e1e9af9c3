"""A folder's tensors as rules take them: by name, with the shape and the type checked."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ferrule.errors import ModelError
from ferrule.ir.dtypes import BF16, F16, F32, DType
from ferrule.ir.weight import Weight
from ferrule.weights.pieces import Piece, SourceTensor
from ferrule.weights.precision import stays_exact

FLOATS = F32, F16, BF16
BYTES = DType("u8", -1, 1, 1, bits=8)
"""Safetensors' U8, which GGUF does not have."""


@dataclass(frozen=True)
class Shelf:
    folder: Path
    stored: Mapping[str, Weight]
    names: Sequence[str]
    """Those of `stored`, sorted."""
    taken: set[str]
    source: str = ""
    """What the folder's names start with here."""
    target: str = ""
    """What GGUF's names start with here."""

    @classmethod
    def of(cls, folder: Path, stored: Mapping[str, Weight]) -> Shelf:
        return cls(folder, stored, sorted(stored), set())

    def under(self, source: str, target: str) -> Shelf:
        return replace(self, source=self.source + source, target=self.target + target)

    def has(self, name: str) -> bool:
        return self.source + name in self.stored

    def take(self, name: str, shape: tuple[int, ...], types: Sequence[DType] = FLOATS) -> Weight:
        name = self.source + name
        if (weight := self.stored.get(name)) is None:
            raise ModelError(f"{self.folder} lacks tensor {name}, which its config.json calls for.")
        if weight.shape != shape:
            raise ModelError(
                f"{self.folder}: tensor {name} has shape {weight.shape}, but config.json calls "
                f"for {shape}."
            )
        if weight.dtype not in types:
            raise ModelError(
                f"{self.folder}: tensor {name} has type {weight.dtype.name.upper()}, and must be "
                f"{' or '.join(dtype.name.upper() for dtype in types)}."
            )
        self.taken.add(name)
        return weight

    def discard(self, prefixes: tuple[str, ...]) -> None:
        for start in (self.source + prefix for prefix in prefixes):
            at = bisect.bisect_left(self.names, start)
            while at < len(self.names) and self.names[at].startswith(start):
                self.taken.add(self.names[at])
                at += 1

    def give(self, name: str, shape: tuple[int, ...], pieces: Sequence[Piece]) -> SourceTensor:
        name, types = self.target + name, {piece.dtype for piece in pieces}
        dtype = F32 if stays_exact(name, shape) or len(types) > 1 else types.pop()
        return SourceTensor(name, dtype, shape, tuple(pieces))
