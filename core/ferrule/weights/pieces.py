"""A tensor in GGUF's terms whose bytes are still where its files have them.

Reordering, transposing and slicing are NumPy views of the mapped file, so they read nothing, and a
tensor of any size can be converted a few megabytes at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ferrule.ir.dtypes import Array, DType
from ferrule.ir.weight import Weight

_SLAB_VALUES = 1 << 20


def blocks_of(weight: Weight) -> Array:
    """An opaque item for each block, which in a plain type is one value."""
    *outer, width = weight.shape
    items = weight.data.view(f"V{weight.dtype.block_bytes}")
    return items.reshape(*outer, width // weight.dtype.block)


def flat_bytes(view: Array) -> Array:
    return np.ascontiguousarray(view).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Piece:
    """Whole rows of a tensor."""

    dtype: DType
    sources: tuple[Weight, ...]
    views: tuple[Array, ...]
    """One of each source, all of one shape, with an item for each block in GGUF's order."""
    convert: Callable[..., Array] = flat_bytes
    """From the views to bytes of `dtype`."""

    @classmethod
    def of(cls, weight: Weight) -> Piece:
        return cls(weight.dtype, (weight,), (blocks_of(weight),))

    @property
    def size(self) -> int:
        return self.views[0].size * self.dtype.block

    def split(self, width: int) -> Iterator[Piece]:
        """Into runs of a few megabytes, where rows have `width` values."""
        length = len(self.views[0])
        each = self.size // max(length, 1)
        if self.size <= max(_SLAB_VALUES, width) or each % width:
            yield self
        elif each > _SLAB_VALUES:
            for at in range(length):
                yield from replace(self, views=tuple(v[at] for v in self.views)).split(width)
        else:
            step = _SLAB_VALUES // each
            for at in range(0, length, step):
                yield replace(self, views=tuple(view[at : at + step] for view in self.views))

    def data(self, dtype: DType) -> Array:
        data = self.convert(*self.views)
        if dtype is self.dtype:
            return data
        return dtype.encode(self.dtype.decode(data, [self.size]))

    def spans(self) -> Iterator[Weight]:
        """The stretch of each file that it lies in."""
        for source, view in zip(self.sources, self.views, strict=True):
            (start, stop), dtype = byte_bounds(view), source.dtype
            offset = source.offset + start - byte_bounds(source.data)[0]
            shape = ((stop - start) // dtype.block_bytes * dtype.block,)
            yield Weight(source.name, dtype, shape, source.storage, offset)

    def evict(self) -> None:
        for span in self.spans():
            span.evict()


@dataclass(frozen=True)
class SourceTensor:
    name: str
    dtype: DType
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, weight: Weight) -> SourceTensor:
        return cls(weight.name, weight.dtype, weight.shape, (Piece.of(weight),))

    def parts(self) -> Iterator[Piece]:
        for piece in self.pieces:
            if piece.size:
                yield from piece.split(self.shape[-1])

    def slabs(self, dtype: DType) -> Iterator[Array]:
        """Its bytes in `dtype`, a few megabytes at a time."""
        for part in self.parts():
            yield part.data(dtype)
            part.evict()

    def weight(self) -> Weight:
        """The mapped bytes if they will do as they are, and otherwise a copy made on first use."""
        piece, *others = self.pieces
        plain = not others and piece.convert is flat_bytes and piece.dtype is self.dtype
        if plain and piece.views[0].flags.c_contiguous:
            (span,) = piece.spans()
            if span.offset % self.dtype.block_bytes == 0:
                return replace(span, name=self.name, shape=self.shape)
        copy = np.empty(self.dtype.nbytes(self.shape), np.uint8)

        @functools.cache
        def fill() -> None:
            at = 0
            for slab in self.slabs(self.dtype):
                copy[at : at + len(slab)] = slab
                at += len(slab)

        storage = copy.view()
        storage.flags.writeable = False
        return _Deferred(self.name, self.dtype, self.shape, storage, fill=fill)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Deferred(Weight):
    """So that inspecting a model with experts, or refusing it, does not copy most of it."""

    fill: Callable[[], None] = field(repr=False)

    @property
    def data(self) -> Array:
        self.fill()
        return super().data

    def part(self, axis: int, start: int, stop: int) -> Weight:
        self.fill()
        return super().part(axis, start, stop)
