"""SmolVLM's and Idefics3's encoder: SigLIP over square tiles, and then over the whole picture
shrunk to one. Each square of neighbouring patches becomes one row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Array, Tensor
from ferrule.nn import Settings, Weights, vision
from ferrule.nn.vision import Levels, Rows, Run, Spans, Tower

_TILE = "tile"
_EDGE = "<fake_token_around_image>"
_MAX_EDGE = 4096
"""transformers scales no picture beyond it."""
_MAX_TILES = 16
"""Along one side. Real models have at most 4."""

Size = tuple[int, int]


def _with_longest(size: Size, longest: int, multiple: int) -> Size:
    """Scaled to that longest side, with the other side rounded up to a multiple."""
    height, width = size
    aspect = width / height
    other = int(longest / aspect if width >= height else longest * aspect)
    other = max(-(-other // multiple) * multiple, 1)
    return (other, longest) if width >= height else (longest, other)


class SmolVlm:
    placeholder = "<image>"
    largest = (_TILE,)
    both_ways = 0

    def __init__(self, settings: Settings, w: Weights, text: Settings) -> None:
        self.w, self.tower, self.levels = w, Tower.read(settings), Levels.read(settings)
        self.tile = settings.count("vision.image_size")
        self.merge = settings.count("vision.projector.scale_factor", 2)
        self.longest = min(settings.count("vision.preproc_image_size", self.tile), _MAX_EDGE)
        if self.tile % (self.tower.patch * self.merge) or self.longest > _MAX_TILES * self.tile:
            raise ModelError(
                f"its tiles of {self.tile} pixels must be whole squares of {self.merge} by "
                f"{self.merge} patches, and at most {_MAX_TILES} to a side"
            )
        self.side = self.tile // self.tower.patch
        self.rows = Rows((self.side // self.merge) ** 2)

    def layout(self, height: int, width: int) -> Sequence[str | Rows]:
        down, across = (length // self.tile for length in self._sizes(height, width)[1])
        parts: list[str | Rows] = []
        if down * across > 1:
            for row in range(1, down + 1):
                for column in range(1, across + 1):
                    parts += [f"{_EDGE}<row_{row}_col_{column}>", self.rows]
                parts.append("\n")
            parts.append("\n")
        return [*parts, f"{_EDGE}<global-img>", self.rows, _EDGE]

    def runs(self, pixels: Array) -> Iterator[Run]:
        tile = self.tile
        for size in self._sizes(*pixels.shape[:2]):
            pixels = vision.resize(pixels, *size, "lanczos")
        corners = [(y, x) for y in range(0, size[0], tile) for x in range(0, size[1], tile)]
        views = [pixels[y : y + tile, x : x + tile] for y, x in corners]
        if len(views) > 1:
            views.append(vision.resize(pixels, tile, tile, "lanczos"))
        return (Run(_TILE, {"pixels": self.levels(view)[None]}) for view in views)

    def graph(self, key: str) -> Tensor:
        w, tower, side, merge = self.w.v, self.tower, self.side, self.merge
        patches, patch = side * side, (tower.patch, tower.patch)
        pixels = ir.input("pixels", [1, self.tile, self.tile, 3])
        x = ir.im2col(pixels, kernel=patch, stride=patch).reshape(patches, 3 * math.prod(patch))
        x = ir.matmul(x, vision.kernel(w.patch_embd, tower.width, 3, *patch))
        x = x + w.patch_embd.tensor("bias", tower.width)
        x = x + ir.cast(w.position_embd.weight(patches, tower.width), dtype=ir.F32)
        spans = Spans.fixed([patches])
        for layer in range(tower.layers):
            x = vision.block(x, w.blk[layer], tower, spans, "gelu_tanh")
        x = nn.layer_norm(x, w.post_ln, tower.eps)
        squares = x.reshape(side // merge, merge, side // merge, merge * tower.width)
        rows = ir.transpose(squares, axes=(0, 2, 1, 3))
        return nn.linear(rows.reshape(self.rows.count, merge**2 * tower.width), self.w.mm.model.fc)

    def arrange(self, height: int, width: int, results: Sequence[Array]) -> Array:
        return np.concatenate(results)

    def _sizes(self, height: int, width: int) -> tuple[Size, Size]:
        """A picture is resized twice: to the longest side, and then to whole tiles."""
        scaled, tile = _with_longest((height, width), self.longest, 2), self.tile
        tiled = _with_longest(scaled, -(-max(scaled) // tile) * tile, tile)
        return scaled, (max(tiled[0], tile), max(tiled[1], tile))


PROJECTORS = {"idefics3": SmolVlm}
