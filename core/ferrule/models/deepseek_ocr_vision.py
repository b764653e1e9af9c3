"""DeepSeek-OCR's encoder: SAM, two convolutions that keep one patch in 16, and CLIP over those.

Every picture has an overview. A large one is also cut into tiles, which are encoded as one batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Array, Tensor
from ferrule.models.sam import PATCH, Convolution, Sam, floats, resampled
from ferrule.nn import Settings, Weights
from ferrule.nn.patches import cut
from ferrule.nn.vision import Levels, Rows, Run, Spans, Tower, block, require_text, resize

OVERVIEW, TILE = 1024, 640
"""The sides of the views, in pixels."""

_CELL = 4 * PATCH
_GREY = 127
CLIP_EPS = 1e-5
"""llama.cpp's converter records SAM's in its place."""
_BATCH = 9
"""The most tiles in a run. It bounds both the memory and the number of plans."""
_MOST_TILES = 64
_LARGEST_VIEW = 2048


def _view_side(settings: Settings, key: str, default: int) -> int:
    side = settings.count(key, default)
    if side % _CELL or side > _LARGEST_VIEW:
        raise ModelError(
            f"its clip.{key} is {side}, and Ferrule needs a multiple of {_CELL} up to "
            f"{_LARGEST_VIEW}"
        )
    return side


def _embedding(w: Weights, name: str, width: int) -> Array:
    """A row that goes into the prompt as it is."""
    stored = w.tensor(name, width).origin
    assert isinstance(stored, ir.Weight)
    return stored.values()


def clip(patches: Tensor, w: Weights, tower: Tower) -> Tensor:
    """Over [views, side * side, width], which take the place of its own patch embeddings."""
    views, count, width = patches.type.bounds
    table = floats(w.position_embd.weight(None, width))
    learned = table.type.bounds[0] - 1
    if not (side := math.isqrt(learned)) or side**2 != learned:
        raise ModelError(
            f"its v.position_embd.weight has {learned + 1} rows, and needs one more than a square"
        )
    first = ir.narrow(table, start=0, stop=1, axis=0) + w.tensor("class_embd", width)
    grid = ir.narrow(table, start=1, stop=1 + learned, axis=0).reshape(1, side, side, width)
    classes = ir.gather(first, ir.constant(np.zeros((views, 1), int)))
    x = ir.concat(classes, patches + resampled(grid, math.isqrt(count)), axis=1)
    x = nn.layer_norm(x.reshape(views * (1 + count), width), w.pre_ln, tower.eps)
    spans = Spans.fixed([1 + count] * views)
    for layer in range(tower.layers):
        x = block(x, w.blk[layer], tower, spans, "quick_gelu")
    return ir.narrow(x.reshape(views, 1 + count, width), start=1, stop=1 + count, axis=1)


class DeepseekOcrVision:
    """A graph's key is the number of its views and their side."""

    placeholder = "<image>"
    both_ways = 0

    def __init__(self, settings: Settings, w: Weights, text: Settings) -> None:
        require_text(text, "deepseek2-ocr")
        self.w, self.levels = w, Levels.read(settings)
        self.tower = replace(Tower.read(settings), eps=CLIP_EPS)
        self.sam = Sam(settings, w.v.sam)
        halve = Convolution(w.v.sam.net_2, self.sam.smooth.out, 3, stride=2)
        again = Convolution(w.v.sam.net_3, halve.out, 3, stride=2, out=self.tower.width)
        self.compressor = halve, again
        w.v.patch_embd.ignore()
        width = w.mm.model.fc.matrix(None, 2 * self.tower.width)[0].type.bounds[0]
        self.newline = _embedding(w.v, "image_newline", width)
        self.separator = _embedding(w.v, "view_seperator", width)
        self.overview = _view_side(settings, "vision.preproc_image_size", OVERVIEW)
        self.tile = _view_side(settings, "vision.preproc_tile_size", TILE)
        least = settings.count("vision.preproc_min_tiles", 2, least=0)
        most = settings.count("vision.preproc_max_tiles", 9, least=0)
        if not least <= most <= _MOST_TILES:
            raise ModelError(
                f"it has from {least} to {most} tiles, and Ferrule needs a range within 0 to "
                f"{_MOST_TILES}"
            )
        counts = range(max(least, 1), most + 1)
        self.grids = [(n // x, x) for n in counts for x in range(1, n + 1) if not n % x]
        self.largest = [(1, self.overview), *[(min(most, _BATCH), self.tile)] * bool(most)]

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The tiles down and across whose proportions are nearest. Of equals, it is the last that
        the picture more than half fills."""
        best, nearest = (0, 0), math.inf
        for down, across in self.grids if max(height, width) > self.tile else ():
            distance = abs(width / height - across / down)
            fills = 2 * height * width > down * across * self.tile**2
            if distance < nearest or (distance == nearest and fills):
                best, nearest = (down, across), distance
        return best

    def layout(self, height: int, width: int) -> Sequence[str | Rows]:
        down, across = (tiles * self.tile // _CELL for tiles in self.grid(height, width))
        side = self.overview // _CELL
        return Rows(down * (across + 1) + side * (side + 1) + 1), "\n"

    def runs(self, pixels: Array) -> Iterator[Run]:
        yield Run((1, self.overview), {"pixels": self.levels(self._squared(pixels))[None]})
        down, across = self.grid(*pixels.shape[:2])
        if not down:
            return
        tiles = cut(resize(pixels, down * self.tile, across * self.tile, "bicubic"), self.tile)
        for start in range(0, len(tiles), _BATCH):
            batch = tiles[start : start + _BATCH]
            yield Run((len(batch), self.tile), {"pixels": self.levels(batch)})

    def graph(self, key: tuple[int, int]) -> Tensor:
        views, side = key
        x = self.sam(ir.input("pixels", [views, side, side, 3]))
        for halve in self.compressor:
            x = halve(x, padding=1)
        x = x.reshape(views, (side // _CELL) ** 2, x.width)
        return nn.linear(ir.concat(clip(x, self.w.v, self.tower), x), self.w.mm.model.fc)

    def arrange(self, height: int, width: int, results: Sequence[Array]) -> Array:
        """The tiles as one mosaic, then the overview, then the separator."""
        overview, *batches = results
        tiles = [self._lines(np.concatenate(batches), *self.grid(height, width))] if batches else []
        return np.concatenate([*tiles, self._lines(overview, 1, 1), self.separator[None]])

    def _lines(self, views: Array, down: int, across: int) -> Array:
        """Their rows in reading order, with a newline after each line of the whole mosaic."""
        side, width = math.isqrt(views.shape[1]), views.shape[2]
        mosaic = views.reshape(down, across, side, side, width).swapaxes(1, 2)
        lines = mosaic.reshape(down * side, across * side, width)
        ends = np.broadcast_to(self.newline, (len(lines), 1, width))
        return np.concatenate([lines, ends], axis=1).reshape(-1, width)

    def _squared(self, pixels: Array) -> Array:
        """The whole picture, in the middle of a grey square."""
        sides, whole = pixels.shape[:2], self.overview
        height, width = (max(round(side / max(sides) * whole), 1) for side in sides)
        top, left = round((whole - height) / 2), round((whole - width) / 2)
        square = np.full((whole, whole, 3), _GREY, np.uint8)
        square[top : top + height, left : left + width] = resize(pixels, height, width, "bicubic")
        return square


PROJECTORS = {"deepseekocr": DeepseekOcrVision}
