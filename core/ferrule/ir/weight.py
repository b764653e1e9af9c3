"""A weight: a handle on immutable bytes, usually part of a mapped file."""

from __future__ import annotations

import mmap
from dataclasses import dataclass, field

import numpy as np

from ferrule.errors import GraphError
from ferrule.ir.dtypes import Array, DType


@dataclass(frozen=True, eq=False)
class Weight:
    """`shape` is in NumPy's order, so a matrix is (output rows, input columns)."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    storage: mmap.mmap | Array = field(repr=False)
    """A read-only file mapping, or a flat array of bytes."""
    offset: int = 0

    def __post_init__(self) -> None:
        if self.offset + self.nbytes > len(self.storage):
            raise GraphError(
                f"Weight {self.name} of type {self.dtype} and shape {self.shape} needs "
                f"{self.nbytes:,} bytes but has {len(self.storage) - self.offset:,}."
            )

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

    @property
    def data(self) -> Array:
        """The stored bytes, flat and not copied."""
        return np.frombuffer(self.storage, np.uint8, self.nbytes, self.offset)

    def values(self) -> Array:
        return self.dtype.decode(self.data, self.shape)

    def evict(self) -> None:
        """Gives back the file's pages once they are copied elsewhere. They stay readable."""
        if isinstance(self.storage, mmap.mmap) and self.nbytes:
            start = self.offset - self.offset % mmap.PAGESIZE
            self.storage.madvise(mmap.MADV_DONTNEED, start, self.offset + self.nbytes - start)
