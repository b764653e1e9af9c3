"""The image encoder of Segment Anything: a ViT whose scores depend on how far apart patches are.

Most layers attend within windows. A neck of convolutions follows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Settings, Weights
from ferrule.nn.patches import cut
from ferrule.nn.vision import Spans, kernel, mlp

PATCH = 16
GLOBAL_LAYERS = 2, 5, 8, 11

_EPS = 1e-6
_WIDEST_WINDOW = 64


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    window: int

    @classmethod
    def read(cls, settings: Settings) -> Config:
        keys = "sam.block_count", "sam.embedding_length", "sam.head_count", "window_size"
        cfg = cls(*(settings.count(f"vision.{key}") for key in keys))
        if cfg.width % cfg.heads:
            raise ModelError(f"its SAM's {cfg.heads} heads do not divide its width of {cfg.width}")
        if cfg.window > _WIDEST_WINDOW:
            raise ModelError(
                f"its clip.vision.window_size is {cfg.window}, and Ferrule needs at most "
                f"{_WIDEST_WINDOW}"
            )
        return cfg

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Windows:
    """Squares of patches that see only each other. Those at an edge are filled up with zeros."""

    side: int
    spans: Spans
    places: Tensor
    """[patches, heads, 2 * side]: each patch's y and x in its window, one-hot."""
    order: tuple[Tensor, Tensor] | None
    """The rows that lead into the windows and back. None if a window is a whole view."""

    @classmethod
    def over(cls, views: int, grid: int, side: int, heads: int) -> Windows:
        patches, margin = views * grid**2, (0, -grid % side)
        numbers = np.arange(patches).reshape(views, grid, grid)
        padded = np.pad(numbers, [(0, 0), margin, margin], constant_values=patches)
        inward = cut(np.concatenate(padded), side).reshape(-1)
        order = ir.constant(inward), ir.constant(np.argsort(inward)[:patches])
        y, x = np.divmod(np.arange(len(inward))[:, None].repeat(heads, 1) % side**2, side)
        one_hot = ir.constant(np.eye(side))
        places = ir.concat(*(ir.gather(one_hot, ir.constant(at)) for at in (y, x)))
        spans = Spans.fixed([side**2] * (len(inward) // side**2))
        return cls(side, spans, places, None if side == grid else order)

    def split(self, x: Tensor) -> Tensor:
        if self.order is None:
            return x
        return ir.gather(ir.concat(x, ir.constant(np.zeros((1, x.width))), axis=0), self.order[0])

    def join(self, x: Tensor) -> Tensor:
        return x if self.order is None else ir.gather(x, self.order[1])


def floats(weight: Tensor) -> Tensor:
    return weight if weight.dtype is ir.F32 else ir.cast(weight, dtype=ir.F32)


def resampled(table: Tensor, side: int) -> Tensor:
    """From learned positions [1, height, width, channels] to [side * side, channels]."""
    if table.shape[1:3] != (side, side):
        table = ir.interpolate(table, size=(side, side), mode="bicubic", antialias=True)
    return table.reshape(side * side, table.width)


def relative_scores(q: Tensor, w: Weights, side: int, axis: int) -> Tensor:
    """q . R[its place - the key's], for each place that a key can have along y (axis 1) or x (2).
    From [patches, heads, head_dim] to [patches, heads, side]."""
    (patches, heads, head_dim), offsets = q.type.bounds, 2 * side - 1
    table = floats(w.weight(None, head_dim))
    if (length := table.type.bounds[0]) != offsets:
        stretched = ir.interpolate(table.reshape(1, 1, length, head_dim), size=(1, offsets))
        table = stretched.reshape(offsets, head_dim)
    places = np.arange(side)
    by_place = ir.gather(table, ir.constant(places[:, None] - places + side - 1))
    after = side * heads if axis == 1 else heads
    before = patches * heads // (side * after)
    queries = ir.transpose(q.reshape(before, side, after, head_dim), axes=(1, 0, 2, 3))
    scores = ir.matmul(queries.reshape(side, before * after, head_dim), by_place)
    scores = ir.transpose(scores.reshape(side, before, after, side), axes=(1, 0, 2, 3))
    return scores.reshape(patches, heads, side)


def attention(x: Tensor, w: Weights, cfg: Config, windows: Windows) -> Tensor:
    """The relative scores ride on the queries, where a key's one-hot place picks its own. So no
    matrix of patches by patches is ever held."""
    x = windows.split(x)
    q, k, v = (nn.heads(x, to, cfg.heads, cfg.head_dim) for to in w.qkv.split(*[cfg.width] * 3))
    by_y = relative_scores(q, w.pos_h, windows.side, axis=1)
    by_x = relative_scores(q, w.pos_w, windows.side, axis=2)
    q, k = ir.concat(q * cfg.head_dim**-0.5, by_y, by_x), ir.concat(k, windows.places)
    return nn.linear(windows.join(windows.spans.attend(q, k, v, scale=1.0)), w.out, cfg.width)


def block(x: Tensor, w: Weights, cfg: Config, windows: Windows) -> Tensor:
    x = x + attention(nn.layer_norm(x, w.pre_ln, _EPS), w.attn, cfg, windows)
    return x + mlp(nn.layer_norm(x, w.post_ln, _EPS), w.mlp.lin1, w.mlp.lin2, "gelu")


class Convolution:
    """A square one. Its filters are made once, so that all plans share them."""

    def __init__(
        self, w: Weights, channels: int, size: int, stride: int = 1, out: int | None = None
    ) -> None:
        self.filters = kernel(w, out, channels, size, size)
        self.size, self.stride, self.out = size, stride, self.filters.type.bounds[0]

    def __call__(self, x: Tensor, padding: int = 0) -> Tensor:
        size, stride, margin = ((n, n) for n in (self.size, self.stride, padding))
        return ir.matmul(ir.im2col(x, kernel=size, stride=stride, padding=margin), self.filters)


class Sam:
    def __init__(self, settings: Settings, w: Weights) -> None:
        self.w = w
        self.cfg = cfg = Config.read(settings)
        self.embed = Convolution(w.patch_embd, 3, PATCH, PATCH, out=cfg.width)
        self.narrow = Convolution(w.neck[0], cfg.width, 1)
        self.smooth = Convolution(w.neck[2], self.narrow.out, 3)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [views, side, side, 3] to [views, side / 16, side / 16, channels]."""
        w, cfg = self.w, self.cfg
        x = self.embed(pixels) + w.patch_embd.tensor("bias", cfg.width)
        views, grid = x.type.bounds[:2]
        positions = resampled(floats(w.pos_embd.weight(1, None, None, cfg.width)), grid)
        x = (x.reshape(views, grid**2, cfg.width) + positions).reshape(views * grid**2, cfg.width)
        near, whole = (Windows.over(views, grid, side, cfg.heads) for side in (cfg.window, grid))
        for layer in range(cfg.layers):
            x = block(x, w.blk[layer], cfg, whole if layer in GLOBAL_LAYERS else near)
        x = nn.layer_norm(self.narrow(x.reshape(views, grid, grid, cfg.width)), w.neck[1], _EPS)
        return nn.layer_norm(self.smooth(x, padding=1), w.neck[3], _EPS)
