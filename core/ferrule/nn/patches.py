"""Pictures of any size as a list of patches, so that one plan serves them all."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import I32, Array, Dim, Tensor
from ferrule.nn.vision import Spans, Tower

_MOST_PATCHES = 1 << 16


def cut(pixels: Array, side: int) -> Array:
    """From [height, width, ...] to [squares, side, side, ...], row by row."""
    height, width, *rest = pixels.shape
    squares = pixels.reshape(height // side, side, width // side, side, *rest).swapaxes(1, 2)
    return squares.reshape(-1, side, side, *rest)


@dataclass(frozen=True)
class Patches:
    """A run's inputs. A cell is a square of patches, which becomes one row of the prompt."""

    pixels: Tensor
    """[patches, patch, patch, 3]"""
    y: Tensor
    x: Tensor
    cells: Tensor
    """i32[cells, merge, merge]: the patches of each."""
    spans: Spans

    @classmethod
    def given(cls, most_cells: int, merge: int, tower: Tower) -> Patches:
        if (most := most_cells * merge**2) > _MOST_PATCHES:
            raise ModelError(
                f"it cuts a picture into as many as {most:,} patches, {merge} by {merge} for each "
                f"of {most_cells:,} tokens, and Ferrule takes at most {_MOST_PATCHES:,}"
            )
        if tower.head_dim % 4:
            raise ModelError(f"its heads are {tower.head_dim} wide, and rope needs a multiple of 4")
        patches = Dim("patches", most)
        return cls(
            ir.input("pixels", [patches, tower.patch, tower.patch, 3]),
            ir.input("y", [patches], I32),
            ir.input("x", [patches], I32),
            ir.input("cells", [Dim("cells", most_cells), merge, merge], I32),
            Spans.given(patches),
        )

    @staticmethod
    def inputs(pixels: Array, merge: int, tower: Tower) -> dict[str, Array]:
        """Of a picture whose sides are whole cells."""
        down, across = (side // tower.patch for side in pixels.shape[:2])
        numbers = np.arange(down * across, dtype=np.int32)
        y, x = np.divmod(numbers, across)
        cells = cut(numbers.reshape(down, across), merge)
        named = {"pixels": cut(pixels, tower.patch), "y": y, "x": x, "cells": cells}
        return named | Spans.inputs([len(numbers)])

    def columns(self) -> Tensor:
        """[patches, 3 * patch * patch], for a convolution whose stride is its size."""
        patches, (_, patch, *_) = self.pixels.shape[0], self.pixels.type.bounds
        columns = ir.im2col(self.pixels, kernel=(patch, patch), stride=(patch, patch))
        return columns.reshape(patches, columns.width)

    def by_cell(self, x: Tensor) -> Tensor:
        """From [patches, width] to [cells, merge, merge, width]."""
        return ir.gather(x, self.cells)


def angles(places: Tensor, base: float, head_dim: int) -> Tensor:
    """Those of rope along one side of a picture, which turns half of each head."""
    frequencies = ir.constant(base ** -np.linspace(0, 1, head_dim // 4, endpoint=False))
    return ir.cast(places, dtype=ir.F32).reshape(places.shape[0], 1) * frequencies
