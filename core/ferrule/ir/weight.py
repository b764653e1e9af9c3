"""A weight: a handle on immutable bytes, usually part of a mapped file."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ferrule import system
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
    recipe: Callable[[], tuple[Any, ...]] | None = field(default=None, repr=False)
    """What it is pickled as, if another process can find it in files of its own."""

    def __post_init__(self) -> None:
        if self.offset + self.nbytes > len(self.storage):
            raise GraphError(
                f"Weight {self.name} of type {self.dtype} and shape {self.shape} needs "
                f"{self.nbytes:,} bytes but has {len(self.storage) - self.offset:,}."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe:
            return self.recipe()
        return Weight, (self.name, self.dtype, self.shape, self.data.copy())

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

    @property
    def data(self) -> Array:
        """The stored bytes, flat and not copied."""
        return np.frombuffer(self.storage, np.uint8, self.nbytes, self.offset)

    def values(self) -> Array:
        return self.dtype.decode(self.data, self.shape)

    def part(self, axis: int, start: int, stop: int) -> Weight:
        """A slice, in whole blocks, that reads nothing until its `data` is asked for."""
        return _part(self, self.shape, (0,) * len(self.shape), axis, start, stop)

    def within(self) -> tuple[Weight, tuple[int, ...]]:
        """The weight that it is a part of, or else itself, and the index there of its start."""
        return self, (0,) * len(self.shape)

    def evict(self) -> None:
        """Gives back the file's pages once they are copied elsewhere. They stay readable."""
        self._evict(self.nbytes)

    def _evict(self, nbytes: int) -> None:
        if isinstance(self.storage, mmap.mmap) and nbytes:
            system.drop_pages(self.storage, self.offset, self.offset + nbytes)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Part(Weight):
    """Equal parts of one weight are equal, so that plans share their upload."""

    whole: Weight
    corner: tuple[int, ...]

    def __hash__(self) -> int:
        return hash((self.whole, self.corner, self.shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Part) and other.__reduce__() == self.__reduce__()

    def __reduce__(self) -> tuple[Any, ...]:
        return _box, (self.whole, self.corner, self.shape)

    @property
    def data(self) -> Array:
        """A copy, unless its bytes lie together."""
        *outer, width = self.shape
        shape, strides = (*outer, self.dtype.nbytes([width])), (*_strides(self.whole), 1)
        rows: Array = np.ndarray(shape, np.uint8, self.storage, self.offset, strides)
        return np.ascontiguousarray(rows).reshape(-1)

    def part(self, axis: int, start: int, stop: int) -> Weight:
        return _part(self.whole, self.shape, self.corner, axis, start, stop)

    def within(self) -> tuple[Weight, tuple[int, ...]]:
        return self.whole, self.corner

    def evict(self) -> None:
        *outer, width = self.shape
        self._evict(_distance(self.whole, (*(size - 1 for size in outer), width)))


def _part(
    whole: Weight, shape: tuple[int, ...], corner: tuple[int, ...], axis: int, start: int, stop: int
) -> Weight:
    block = whole.dtype.block if axis == len(shape) - 1 else 1
    if (
        not (0 <= axis < len(shape) and 0 <= start < stop <= shape[axis])
        or start % block
        or stop % block
    ):
        raise GraphError(f"Weight {whole.name} has no part {start}:{stop} along axis {axis}.")
    corner = (*corner[:axis], corner[axis] + start, *corner[axis + 1 :])
    return _box(whole, corner, (*shape[:axis], stop - start, *shape[axis + 1 :]))


def _box(whole: Weight, corner: tuple[int, ...], shape: tuple[int, ...]) -> Weight:
    if shape == whole.shape:
        return whole
    offset = whole.offset + _distance(whole, corner)
    return _Part(whole.name, whole.dtype, shape, whole.storage, offset, whole=whole, corner=corner)


def _strides(weight: Weight) -> list[int]:
    """In bytes, of every axis but the last."""
    return [weight.dtype.nbytes(weight.shape[axis:]) for axis in range(1, len(weight.shape))]


def _distance(weight: Weight, index: tuple[int, ...]) -> int:
    """The bytes ahead of that value."""
    outer = sum(at * stride for at, stride in zip(index, _strides(weight), strict=False))
    return outer + weight.dtype.nbytes(index[-1:])
