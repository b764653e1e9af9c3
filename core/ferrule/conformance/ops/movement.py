"""Ops that move values, and the decoding of every weight type."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import FINE_CACHES, Family
from ferrule.conformance.draws import whole_blocks
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import BF16, F16, F32, I32, Q4_0, DType
from ferrule.ir.dtypes import WEIGHT_TYPES, WRITABLE


def reshape(rng: Generator, dtype: DType) -> Trial:
    """Only that of a constant has anything to copy."""
    s = Sketch(rng)
    x = s.values(dtype, s.tokens, 4, 6)
    return s.trial(x.reshape(s.tokens, 2, 12), s.weight(dtype, 7, 39).reshape(3, 91))


def transpose(rng: Generator, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    return s.trial(
        ir.transpose(s.values(dtype, s.tokens, 3, 17), axes=(0, 2, 1)),
        ir.transpose(s.values(dtype, s.tokens, 5), axes=(0, 1)),
        ir.transpose(s.values(dtype, 33, 65), axes=(1, 0)),
        ir.transpose(s.weight(dtype, 2, 3, 4, 5), axes=(2, 0, 3, 1)),
        ir.transpose(s.values(dtype, 2, 3, 1, 5, 2, 3), axes=(5, 3, 0, 2, 1, 4)),
    )


def narrow(rng: Generator, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    x = s.values(dtype, s.tokens, 4, 37)
    return s.trial(
        ir.narrow(x, start=1, stop=3, axis=1),
        ir.narrow(x, start=36, stop=37),
        ir.narrow(x, start=0, stop=37, axis=2),
        ir.narrow(s.weight(dtype, 5, 3, 2), start=2, stop=4, axis=-3),
        ir.narrow(s.values(dtype, 3001), start=3, stop=2999),
    )


def concat(rng: Generator, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    x, y = s.values(dtype, s.tokens, 4, 7), s.values(dtype, s.tokens, 1, 7)
    return s.trial(
        ir.concat(y, x, y, axis=-2),
        ir.concat(x),
        ir.concat(*(s.values(dtype, s.tokens, width) for width in (1, 32, 3, 2, 65, 1, 8, 5, 1))),
        ir.concat(s.weight(dtype, 2, 131), s.values(dtype, 3, 131), axis=0),
    )


def concat_weights(rng: Generator, dtype: DType) -> Trial:
    """Along each axis, with its own type and with others. A part may be a state."""
    s = Sketch(rng)
    width = whole_blocks(dtype, 33)
    a, b = s.weight(dtype, 2, 3, width), s.weight(dtype, 2, 3, width)
    others = s.floats(2, 3, 5), s.weight(ir.Q8_0, 2, 3, 32), s.pool(Q4_0, 2, 3, 64)
    return s.trial(
        *(ir.concat(a, b, axis=axis) for axis in range(3)),
        ir.concat(others[0], a, *others[1:]),
        ir.concat(s.weight(F16, 2, 1, width), b, axis=1),
    )


def gather(rng: Generator, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    table, batch = s.values(dtype, 3, 4, 5), s.values(dtype, s.tokens, 3, 11)
    rows, one, some = (s.ints(*shape, low=0, high=3) for shape in ((s.tokens, 2), (), (4,)))
    return s.trial(
        ir.gather(table, rows),
        ir.gather(table, one, axis=1),
        ir.gather(s.weight(dtype, 3, 4, 5), some, axis=-1),
        ir.gather(batch, one, axis=1),
        ir.gather(batch, ir.constant([10, 0, 0]), axis=2),
    )


def gather_weights(rng: Generator, dtype: DType, form: str) -> Trial:
    s = Sketch(rng)
    width, at = whole_blocks(dtype, 259), s.ints(s.tokens, low=0, high=67)
    if form == "stack":
        stack = s.weight(dtype, 67, 2, width)
        return s.trial(ir.gather(stack, at), ir.gather(stack, s.ints(low=0, high=2), axis=1))
    table = s.weight(dtype, 67, width)
    rows = ir.gather(table, at), ir.gather(table, ir.constant([66, 0, 31, 32]))
    # Tied embeddings are uploaded as a matrix, which a backend may repack.
    return s.trial(*rows, *([ir.matmul(s.floats(1, width), table)] if form == "tied" else []))


def gather_pool(rng: Generator, dtype: DType) -> Trial:
    s = Sketch(rng)
    pool = s.pool(dtype, ir.Dim("pages", 1 << 26), 2, 3, whole_blocks(dtype, 33), length=5)
    return s.trial(ir.gather(pool, s.ints(s.tokens, low=0, high=5)))


def cast_weights(rng: Generator, dtype: DType) -> Trial:
    s = Sketch(rng)
    shapes = (dtype.block,), (2, 3, whole_blocks(dtype, 515))
    stored = [s.weight(dtype, *shape) for shape in shapes]
    if dtype in WRITABLE:
        stored.append(s.pool(dtype, 3, whole_blocks(dtype, 33)))
    if dtype in (F16, BF16):
        every = np.arange(1 << 16, dtype=np.uint16)
        stored.append(ir.constant(ir.Weight("every", dtype, every.shape, every.view(np.uint8))))
    return s.trial(*(ir.cast(x, dtype=F32) for x in stored))


def scatter(rng: Generator, dtype: DType, width: int, limit: int) -> Trial:
    """Rows of an odd number of halves or blocks share words with their neighbours."""
    s = Sketch(rng, limit)
    width, rows = whole_blocks(dtype, width), limit + 3
    flat, nested = s.pool(dtype, rows, width), s.pool(dtype, rows, 2, width)
    return s.trial(
        ir.scatter(flat, s.distinct(rows, s.tokens), s.floats(s.tokens, width)),
        ir.scatter(nested, s.distinct(2 * rows, s.tokens, 2), s.floats(s.tokens, 2, width)),
    )


_PLAIN = {"dtype": (F32, I32), "limit": LIMITS}
_ROWS = {"width": (1, 64, 67), "limit": LIMITS}

FAMILIES = [
    Family("op/reshape", reshape, {"dtype": (F32, I32)}),
    Family("op/transpose", transpose, _PLAIN),
    Family("op/narrow", narrow, _PLAIN),
    Family("op/concat", concat, _PLAIN),
    Family(
        "op/concat/weights",
        concat_weights,
        {"dtype": WEIGHT_TYPES},
        picks=[(BF16,), (Q4_0,), (ir.Q6_K,)],
    ),
    Family("op/gather", gather, _PLAIN),
    Family(
        "op/gather", gather_weights, {"dtype": WEIGHT_TYPES, "form": ("table", "tied", "stack")}
    ),
    Family("op/gather/pool", gather_pool, {"dtype": WRITABLE}),
    Family("op/cast", cast_weights, {"dtype": WEIGHT_TYPES}, rare=()),
    Family("op/scatter", scatter, {"dtype": FINE_CACHES, **_ROWS}),
    Family("op/scatter", scatter, {"dtype": (Q4_0,), **_ROWS}, picks=[(Q4_0, 67, 16)]),
]
