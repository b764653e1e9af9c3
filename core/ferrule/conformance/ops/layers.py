"""The norm, the gate, the rotations, and writes to the cache."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import FINE_CACHES, Family
from ferrule.conformance.draws import normal, whole_blocks
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.engine.cache import PAGES
from ferrule.ir import F32, Q4_0, DType, Tensor
from ferrule.ir.dtypes import WRITABLE
from ferrule.ir.ops import fused
from ferrule.ir.ops.gates import ACTIVATIONS
from ferrule.ir.ops.layers import HADAMARD_SIZES

_TURNS = ((2, 1, 0), (64, 32, 0), (21, 5, 3), (128, 16, 96), (512, 128, 0))
"""A head's width, the pairs that turn, and their offset."""


def rms_norm(rng: Generator, limit: int) -> Trial:
    s = Sketch(rng, limit)
    shapes = [(s.tokens, width) for width in (1, 7, 64, 129)]
    rows = [s.floats(*shape) for shape in (*shapes, (s.tokens, 3, 31), (2, 4099), (257,))]
    normed = [ir.rms_norm(x, s.weight(F32, x.width), eps=1e-2) for x in rows]
    return s.trial(*normed, ir.rms_norm(rows[1], s.floats(7), eps=0))


def rms_norm_extremes(rng: Generator) -> Trial:
    s = Sketch(rng)
    x = s.floats(5, 67, scale=np.array([0, 1e-20, 1e-3, 300, 1e15])[:, None])
    return s.trial(ir.rms_norm(x, s.weight(F32, 67), eps=1e-6))


def glu(rng: Generator, limit: int) -> Trial:
    s = Sketch(rng, limit)
    shapes = (s.tokens, 1), (s.tokens, 2, 67), (4099,), ()
    return s.trial(*(ir.glu(s.floats(*shape, scale=3), s.floats(*shape)) for shape in shapes))


def glu_extremes(rng: Generator) -> Trial:
    """Far out, `exp` overflows, and must not leave a NaN."""
    s = Sketch(rng)
    gate = np.concatenate([np.linspace(-120, 120, 241), [-1e4, 1e4, -1e30, 1e30]])
    return s.trial(ir.glu(s.given(gate), s.floats(len(gate))))


def activated(rng: Generator, activation: str, limit: int) -> Trial:
    """Usual values, then gates far out, against `up` on both sides of a clamp."""
    s = Sketch(rng, limit)
    x = s.floats(s.tokens, 2, 67, scale=3)
    far = np.concatenate([np.linspace(-12, 12, 193), np.linspace(-120, 120, 41), [-1e30, 1e30]])
    pairs = (x, s.floats(*x.shape)), (x, x), (s.given(far), s.floats(len(far), scale=6))
    return s.trial(*(ir.glu(*pair, activation=activation) for pair in pairs))


def hadamard(rng: Generator, limit: int) -> Trial:
    s = Sketch(rng, limit)
    sizes = HADAMARD_SIZES if limit < 300 else (2, 32, 128)
    rows = [ir.hadamard(s.floats(s.tokens, size), size=size) for size in sizes]
    heads, flat = s.floats(s.tokens, 3, 96), s.floats(192)
    return s.trial(*rows, ir.hadamard(heads, size=32), ir.hadamard(flat, size=64))


def _turning(s: Sketch, heads: int, width: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
    return s.floats(s.tokens, heads, width), s.floats(s.tokens, pairs), s.floats(s.tokens, pairs)


def rope(rng: Generator, turn: tuple[int, int, int], adjacent: bool, limit: int) -> Trial:
    s = Sketch(rng, limit)
    width, pairs, offset = turn
    x, cos, sin = _turning(s, 3 if width < 128 else 1, width, pairs)
    return s.trial(ir.rope(x, cos, sin, adjacent=adjacent, offset=offset))


def _cache(s: Sketch, dtype: DType, heads: int, page: int, width: int) -> tuple[Tensor, Tensor]:
    """A pool with the engine's limit, which nothing may be sized by, and slots in it."""
    pages = s.tokens.limit // page + 2
    pool = s.pool(dtype, PAGES, heads, page, width, length=pages)
    return pool, s.distinct(pages * page, s.tokens)


def cache_write(rng: Generator, dtype: DType, pool: tuple[int, int, int], limit: int) -> Trial:
    s = Sketch(rng, limit)
    heads, page, width = pool[0], pool[1], whole_blocks(dtype, pool[2])
    cache, slots = _cache(s, dtype, heads, page, width)
    return s.trial(ir.cache_write(cache, s.floats(s.tokens, heads, width), slots))


def cache_write_extremes(rng: Generator, dtype: DType) -> Trial:
    """Zeros, ties of each rounding, and both ends of a half's range."""
    s = Sketch(rng)
    x = normal(rng, 6, 64)
    x[0] = 0
    x[1] = np.arange(-32, 32) + 0.5
    x[1, ::32] = 127
    x[2] = 1 + np.arange(64) * 2.0**-11
    x[3] = np.arange(-32, 32) * 2.0**-20
    x[4] = -65504 + np.arange(64)
    x[5] *= np.logspace(-9, 4, 64)
    slots = ir.constant(rng.permutation(8)[:6])
    return s.trial(ir.cache_write(s.pool(dtype, 2, 1, 4, 64), s.given(x[:, None]), slots))


def rope_write(
    rng: Generator, dtype: DType, turn: tuple[int, int, int], adjacent: bool, limit: int
) -> Trial:
    s = Sketch(rng, limit)
    width, pairs, offset = whole_blocks(dtype, turn[0]), turn[1], turn[2]
    heads, page = (3, 5) if width < 128 else (1, 32)
    (pool, slots), (x, cos, sin) = (
        _cache(s, dtype, heads, page, width),
        _turning(s, heads, width, pairs),
    )
    return s.trial(fused.rope_write(pool, x, slots, cos, sin, adjacent=adjacent, offset=offset))


_POOLS = ((3, 1, 1), (2, 32, 64), (3, 5, 67), (1, 16, 512))
"""Heads, page size and head width."""
_POOLED = {"pool": _POOLS, "limit": LIMITS}
_TURNED = {"turn": _TURNS, "adjacent": (False, True), "limit": LIMITS}

FAMILIES = [
    Family("op/rms_norm", rms_norm, {"limit": LIMITS}),
    Family("op/rms_norm/extremes", rms_norm_extremes, {}),
    Family("op/glu", glu, {"limit": LIMITS}),
    Family("op/glu/extremes", glu_extremes, {}),
    Family(
        "op/glu",
        activated,
        {"activation": ACTIVATIONS[1:], "limit": LIMITS},
        picks=[("gelu", 300), ("sigmoid", 1), ("normal", 16), ("clamped", 16)],
    ),
    Family("op/hadamard", hadamard, {"limit": LIMITS}),
    Family("op/rope", rope, _TURNED),
    Family("op/cache_write", cache_write, {"dtype": FINE_CACHES, **_POOLED}),
    Family(
        "op/cache_write", cache_write, {"dtype": (Q4_0,), **_POOLED}, picks=[(Q4_0, _POOLS[2], 300)]
    ),
    Family("op/cache_write/extremes", cache_write_extremes, {"dtype": WRITABLE}),
    Family("op/rope_write", rope_write, {"dtype": FINE_CACHES, **_TURNED}),
    Family(
        "op/rope_write",
        rope_write,
        {"dtype": (Q4_0,), **_TURNED},
        picks=[(Q4_0, (128, 16, 96), False, 16)],
    ),
]
