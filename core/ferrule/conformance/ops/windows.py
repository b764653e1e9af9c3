"""The ops over grids. A batch is the run-time length, and no grid is square."""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.draws import normal
from ferrule.conformance.sketch import Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir.ops.windows import Pair
from ferrule.ir.tensor import OPS

_WINDOWS: dict[str, tuple[Pair, Pair, Pair, Pair]] = {
    "same": ((5, 4), (3, 3), (1, 1), (1, 1)),
    "patches": ((9, 11), (4, 5), (4, 5), (0, 0)),
    "uneven": ((6, 7), (3, 2), (2, 3), (2, 1)),
    "sound": ((1, 23), (1, 12), (1, 6), (0, 0)),
    "long": ((1, 41), (1, 37), (1, 19), (0, 20)),
    "sparse": ((5, 3), (1, 1), (2, 1), (0, 0)),
}
"""A grid's size, and the kernel, stride and padding of its windows."""

_SIZES: dict[str, tuple[Pair, Pair]] = {
    "up": ((3, 4), (7, 9)),
    "down": ((17, 11), (3, 4)),
    "mixed": ((4, 13), (9, 5)),
    "point": ((1, 5), (3, 1)),
    "kept": ((4, 3), (4, 6)),
}


def im2col(rng: Generator, windows: str, channels: int, limit: int) -> Trial:
    s, (size, kernel, stride, padding) = Sketch(rng, limit), _WINDOWS[windows]
    x = s.floats(s.tokens, *size, channels)
    gaps = (1, 1), (2, 1), (1, 2)
    return s.trial(
        *(ir.im2col(x, kernel=kernel, stride=stride, padding=padding, dilation=gap) for gap in gaps)
    )


def col2im(rng: Generator, windows: str, channels: int, limit: int) -> Trial:
    s, (_, kernel, stride, padding) = Sketch(rng, limit), _WINDOWS[windows]
    counts = (3, 4) if kernel[0] > 1 or stride[0] > 1 else (1, 5)
    columns = s.floats(s.tokens, *counts, channels * kernel[0] * kernel[1])
    return s.trial(ir.col2im(columns, kernel=kernel, stride=stride, padding=padding))


def pool(rng: Generator, windows: str, channels: int, limit: int) -> Trial:
    """The second grid is all negative, which shows a maximum that starts from zero."""
    s, (size, kernel, stride, _) = Sketch(rng, limit), _WINDOWS[windows]
    grids = s.floats(s.tokens, *size, channels), s.given(normal(rng, 2, *size, channels) - 9)
    return s.trial(
        *(ir.pool(x, kernel=kernel, stride=stride, mode="mean") for x in grids),
        *(ir.pool(x, kernel=kernel, stride=stride, mode="max") for x in grids),
    )


def special(name: str, rng: Generator) -> Trial:
    """A NaN or an infinity reaches only the results whose windows have it."""
    s, values = Sketch(rng), normal(rng, 2, 4, 5, 54)
    values.flat[rng.choice(values.size, 90, replace=False)] = [np.nan, np.inf, -np.inf] * 30
    attrs = {"mode": "max"} if name == "pool" else {"padding": (1, 1)}
    return s.trial(OPS[name](s.given(values), kernel=(2, 3), stride=(1, 2), **attrs))


def interpolate(rng: Generator, sizes: str, channels: int, limit: int) -> Trial:
    s, (old, new) = Sketch(rng, limit), _SIZES[sizes]
    x, flags = s.floats(s.tokens, *old, channels), (False, True)
    return s.trial(
        *(
            OPS["interpolate"](x, size=new, mode=mode, align_corners=corners, antialias=smooth)
            for mode, corners, smooth in itertools.product(("bilinear", "bicubic"), flags, flags)
        )
    )


_BATCHES = {"channels": (1, 3, 16, 35), "limit": (1, 16)}
_WINDOWED = {"windows": tuple(_WINDOWS), **_BATCHES}
_PICKS = [
    *(("same", 35, 1), ("patches", 3, 16), ("uneven", 16, 16)),
    *(("sound", 35, 1), ("long", 16, 1), ("sparse", 35, 16)),
]

FAMILIES = [
    Family("op/im2col", im2col, _WINDOWED, picks=_PICKS),
    Family("op/col2im", col2im, _WINDOWED, picks=_PICKS),
    Family("op/pool", pool, _WINDOWED, picks=_PICKS[:3]),
    *(Family(f"op/{x}/special", partial(special, x), {}) for x in ("im2col", "col2im", "pool")),
    Family(
        "op/interpolate",
        interpolate,
        {"sizes": tuple(_SIZES), **_BATCHES},
        picks=[("up", 3, 16), ("down", 35, 1), ("mixed", 16, 1), ("point", 1, 1)],
    ),
]
