"""Gemma 4's encoder of pictures: its text blocks over patches, then the mean of each cell.

A picture keeps its proportions, and is scaled up or down to a budget of tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ferrule import ir, nn
from ferrule.errors import InputError
from ferrule.ir import Array, Tensor
from ferrule.nn import Settings, Weights
from ferrule.nn.patches import Patches, angles
from ferrule.nn.vision import Levels, Rows, Run, Spans, Tower, kernel, require_text, resize

TOKENS = 280
"""The publisher's budget, which an mmproj file does not record."""
ROPE_BASE = 100.0

Rotate = Callable[[Tensor], Tensor]


def clamp(x: Tensor, w: Weights, side: str) -> Tensor:
    if not (w.has(f"{side}_min") or w.has(f"{side}_max")):
        return x
    x, most = ir.maximum(x, w.tensor(f"{side}_min", 1)), w.tensor(f"{side}_max", 1)
    return ir.where(ir.less(most, x), most, x)


def linear(x: Tensor, w: Weights, width: int | None = None) -> Tensor:
    """E2B and E4B were trained with bounds on what goes in and what comes out."""
    return clamp(nn.linear(clamp(x, w, "input"), w, width), w, "output")


def bare_norm(x: Tensor, eps: float) -> Tensor:
    return ir.rms_norm(x, ir.constant(np.ones(x.width)), eps=eps)


def rotation(patches: Patches, head_dim: int) -> Rotate:
    """The first half of a head turns with x, and the second with y."""
    turns = (angles(places, ROPE_BASE, head_dim) for places in (patches.x, patches.y))
    by_x, by_y = ((ir.cos(turn), ir.sin(turn)) for turn in turns)

    def rotate(heads: Tensor) -> Tensor:
        heads = ir.rope(heads, *by_x, adjacent=False)
        return ir.rope(heads, *by_y, adjacent=False, offset=head_dim // 2)

    return rotate


def attention(x: Tensor, w: Weights, tower: Tower, spans: Spans, rotate: Rotate) -> Tensor:
    q, k, v = (
        linear(x, to, tower.width).reshape(x.shape[0], tower.heads, tower.head_dim)
        for to in (w.attn_q, w.attn_k, w.attn_v)
    )
    q, k = nn.rms_norm(q, w.attn_q_norm, tower.eps), nn.rms_norm(k, w.attn_k_norm, tower.eps)
    mixed = spans.attend(rotate(q), rotate(k), bare_norm(v, tower.eps), scale=1.0)
    return linear(mixed, w.attn_out, tower.width)


def feed(x: Tensor, w: Weights) -> Tensor:
    gates = linear(x, w.ffn_gate)
    ups = linear(x, w.ffn_up.like(w.ffn_gate), gates.width)
    return linear(ir.glu(gates, ups, activation="gelu"), w.ffn_down, x.width)


def block(x: Tensor, w: Weights, tower: Tower, spans: Spans, rotate: Rotate) -> Tensor:
    attended = attention(nn.rms_norm(x, w.ln1, tower.eps), w, tower, spans, rotate)
    x = x + nn.rms_norm(attended, w.attn_post_norm, tower.eps)
    return x + nn.rms_norm(feed(nn.rms_norm(x, w.ln2, tower.eps), w), w.ffn_post_norm, tower.eps)


class Gemma4Vision:
    placeholder = "<|image|>"
    largest = ("picture",)

    def __init__(self, settings: Settings, w: Weights, text: Settings) -> None:
        require_text(text, "gemma4")
        self.w, self.tower, self.levels = w, Tower.read(settings), Levels.read(settings)
        self.merge = settings.count("vision.projector.scale_factor", 3)
        self.cell = self.merge * self.tower.patch
        self.tokens = settings.count("vision.max_soft_tokens", TOKENS)
        self.tables = w.v.position_embd.weight(2, None, self.tower.width)
        # llama.cpp's files do not say. The causal ones, E2B and E4B, have per-layer inputs.
        usual = not text.count("embedding_length_per_layer_input", 0, least=0)
        self.both_ways = self.tokens if settings.flag("vision.bidirectional", usual) else 0

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The cells down and across."""
        scale = math.sqrt(self.tokens * self.cell**2 / (height * width))
        down, across = (math.floor(scale * side / self.cell) for side in (height, width))
        if not (down and across):
            length = min(max(height, width) // min(height, width), self.tokens)
            down, across = (1, length) if height < width else (length, 1)
        if max(down, across) * self.merge > (places := self.tables.type.bounds[1]):
            raise InputError(
                f"A picture of {width} x {height} has {max(down, across) * self.merge} patches "
                f"along a side, and the projector has positions for {places}. Pad it to a square."
            )
        return down, across

    def layout(self, height: int, width: int) -> Sequence[str | Rows]:
        rows = Rows(math.prod(self.grid(height, width)), both_ways=self.both_ways > 0)
        return "<|image>", rows, "<image|>"

    def runs(self, pixels: Array) -> Iterator[Run]:
        down, across = self.grid(*pixels.shape[:2])
        resized = resize(pixels, down * self.cell, across * self.cell, "bicubic")
        yield Run("picture", Patches.inputs(2 * self.levels(resized) - 1, self.merge, self.tower))

    def graph(self, key: str) -> Tensor:
        w, tower, cell = self.w.v, self.tower, (self.merge, self.merge)
        patches = Patches.given(self.tokens, self.merge, tower)
        filters = kernel(w.patch_embd, tower.width, 3, tower.patch, tower.patch)
        x = ir.matmul(patches.columns(), filters)
        for table, places in zip(self._reachable_tables(), (patches.x, patches.y), strict=True):
            x = x + ir.gather(table, places)
        rotate = rotation(patches, tower.head_dim)
        for layer in range(tower.layers):
            x = block(x, w.blk[layer], tower, patches.spans, rotate)
        pooled = ir.pool(patches.by_cell(x), kernel=cell, stride=cell)
        x = pooled.reshape(pooled.shape[0], tower.width) * math.sqrt(tower.width)
        if w.has("std_bias") or w.has("std_scale"):
            x = (x - w.tensor("std_bias", tower.width)) * w.tensor("std_scale", tower.width)
        return nn.linear(bare_norm(x, tower.eps), self.w.mm.input_projection)

    def arrange(self, height: int, width: int, results: Sequence[Array]) -> Array:
        return results[0]

    def _reachable_tables(self) -> list[Tensor]:
        """Those of x and y. They have 10,240 rows, and the budget reaches only the first 840."""
        stored = self.tables.origin
        assert isinstance(stored, ir.Weight)
        part = stored.part(1, 0, min(self.tokens * self.merge, stored.shape[1]))
        return [ir.constant(table, stored.name) for table in part.values()]


PROJECTORS = {"gemma4v": Gemma4Vision}
