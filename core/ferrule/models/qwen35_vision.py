"""Qwen3.5's encoder of pictures, which is Qwen3-VL's without DeepStack.

A picture keeps about its own size. A learned grid of positions is stretched over its patches, and
an MLP merges each cell of them into a token.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ferrule import ir, nn
from ferrule.errors import InputError, ModelError
from ferrule.ir import Array, Tensor
from ferrule.nn import Rotation, Settings, Weights
from ferrule.nn.patches import Patches, angles
from ferrule.nn.vision import (
    Levels,
    Rows,
    Run,
    Spans,
    Tower,
    activate,
    kernel,
    mlp,
    project,
    require_text,
    resize,
)

ROPE_BASE = 10000.0
EPS = 1e-6
"""That of every norm. llama.cpp's converter records the text model's in its place."""

_FEWEST_TOKENS = 64
_MOST_TOKENS = 4096
"""The publisher allows four times as many, for which a fit would have to set gigabytes aside."""
_MOST_ELONGATED = 200
_CORNERS = 4


def block(x: Tensor, w: Weights, tower: Tower, spans: Spans, rotate: Rotation) -> Tensor:
    q, k, v = project(nn.layer_norm(x, w.ln1, EPS), w, tower)
    mixed = spans.attend(rotate(q), rotate(k), v, tower.head_dim**-0.5)
    x = x + nn.linear(mixed, w.attn_out, tower.width)
    return x + mlp(nn.layer_norm(x, w.ln2, EPS), w.ffn_up, w.ffn_down, "gelu_tanh")


def corners(side: int, down: int, across: int) -> dict[str, Array]:
    """For each patch, the four learned positions around it and their bilinear shares. They are
    inputs because `ir.interpolate` has a fixed size, and would need a plan for each picture."""

    def neighbours(length: int) -> list[tuple[Array, Array]]:
        beyond, before = np.modf(np.linspace(0, side - 1, length))
        return [(before, 1 - beyond), (np.minimum(before + 1, side - 1), beyond)]

    inputs = {}
    pairs = ((y, x) for y in neighbours(down) for x in neighbours(across))
    for at, ((y, y_share), (x, x_share)) in enumerate(pairs):
        inputs[f"corner_{at}"] = np.add.outer(y * side, x).reshape(-1).astype(np.int32)
        inputs[f"share_{at}"] = np.outer(y_share, x_share).reshape(-1, 1).astype(np.float32)
    return inputs


class Qwen35Vision:
    placeholder = "<|image_pad|>"
    largest = ("picture",)
    both_ways = 0

    def __init__(self, settings: Settings, w: Weights, text: Settings) -> None:
        require_text(text, "qwen35", "qwen35moe")
        self.w, self.tower, self.levels = w, Tower.read(settings), Levels.read(settings)
        self.merge = settings.count("vision.spatial_merge_size", 2)
        self.cell = self.merge * self.tower.patch
        self.table = w.v.position_embd.weight(None, self.tower.width)
        self.side = math.isqrt(places := self.table.type.bounds[0])
        if self.side**2 != places:
            raise ModelError(f"its v.position_embd.weight has {places} rows, which make no square")
        usual = (min(tokens * self.cell**2, 1 << 24) for tokens in (_FEWEST_TOKENS, _MOST_TOKENS))
        least, most = map(
            settings.count, ("vision.image_min_pixels", "vision.image_max_pixels"), usual
        )
        self.most_pixels = min(most, _MOST_TOKENS * self.cell**2)
        self.least_pixels = min(least, self.most_pixels)

    @property
    def most_tokens(self) -> int:
        """Sides are rounded up to reach the least area, and none is rounded down to nothing."""
        least, most = self.least_pixels / self.cell**2, self.most_pixels / self.cell**2
        return math.ceil(max(most, least + 2 * math.sqrt(_MOST_ELONGATED * most) + 1))

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The cells down and across."""
        if max(height, width) > _MOST_ELONGATED * min(height, width):
            raise InputError(
                f"A picture of {width} x {height} is too narrow for Qwen3.5, which takes sides of "
                f"at most {_MOST_ELONGATED} to 1. Crop or pad it."
            )
        sides, cell = (height, width), self.cell
        down, across = (round(side / cell) for side in sides)
        if down * across * cell**2 > self.most_pixels:
            excess = math.sqrt(height * width / self.most_pixels)
            down, across = (max(math.floor(side / excess / cell), 1) for side in sides)
        elif down * across * cell**2 < self.least_pixels:
            lack = math.sqrt(self.least_pixels / (height * width))
            down, across = (math.ceil(side * lack / cell) for side in sides)
        return down, across

    def layout(self, height: int, width: int) -> Sequence[str | Rows]:
        down, across = self.grid(height, width)
        return [Rows(down * across, columns=across)]

    def runs(self, pixels: Array) -> Iterator[Run]:
        down, across = self.grid(*pixels.shape[:2])
        resized = resize(pixels, down * self.cell, across * self.cell, "bicubic")
        inputs = Patches.inputs(self.levels(resized), self.merge, self.tower)
        yield Run("picture", inputs | corners(self.side, down * self.merge, across * self.merge))

    def embed(self, patches: Patches) -> Tensor:
        """The convolution spans two frames of a video, and a picture is both."""
        w, tower, columns = self.w.v.patch_embd, self.tower, patches.columns()
        x = w.tensor("bias", tower.width)
        for frame in ("weight", "weight.1"):
            x = x + ir.matmul(columns, kernel(w, tower.width, 3, *[tower.patch] * 2, name=frame))
        for at in range(_CORNERS):
            corner = ir.input(f"corner_{at}", x.shape[:1], ir.I32)
            x = x + ir.gather(self.table, corner) * ir.input(f"share_{at}", [x.shape[0], 1])
        return x

    def graph(self, key: str) -> Tensor:
        w, tower = self.w, self.tower
        patches = Patches.given(self.most_tokens, self.merge, tower)
        turn = ir.concat(*(angles(at, ROPE_BASE, tower.head_dim) for at in (patches.y, patches.x)))
        x, rotate = self.embed(patches), Rotation(ir.cos(turn), ir.sin(turn), adjacent=False)
        for layer in range(tower.layers):
            x = block(x, w.v.blk[layer], tower, patches.spans, rotate)
        cells = patches.by_cell(nn.layer_norm(x, w.v.post_ln, EPS))
        x = cells.reshape(cells.shape[0], self.merge**2 * tower.width)
        return nn.linear(activate(nn.linear(x, w.mm[0]), "gelu"), w.mm[2])

    def arrange(self, height: int, width: int, results: Sequence[Array]) -> Array:
        return results[0]


PROJECTORS = {"qwen3vl_merger": Qwen35Vision}
