"""`matmul` and the fusions around it, for every weight type."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.draws import layer_weight, normal, whole_blocks
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import F32, Array, DType, Tensor
from ferrule.ir.dtypes import WEIGHT_TYPES, WRITABLE
from ferrule.ir.ops import fused
from ferrule.ir.ops.gates import ACTIVATIONS

_SHAPES = ((1, 1), (31, 127), (64, 256), (129, 65), (17, 769), (9, 2083))
"""Rows and columns, around the edges of tiles. A block format rounds the columns up."""
_FUSED_SHAPES = ((7, 33), (65, 256), (33, 1031))


def matmul(rng: Generator, dtype: DType, shape: tuple[int, int], limit: int) -> Trial:
    s = Sketch(rng, limit)
    rows, columns = shape[0], whole_blocks(dtype, shape[1])
    return s.trial(ir.matmul(s.floats(s.tokens, columns), s.weight(dtype, rows, columns)))


def sparse(rng: Generator, dtype: DType, limit: int) -> Trial:
    """With one activation in a row, a result is one weight, and a wrong code cannot hide in the
    rounding of a long sum."""
    s = Sketch(rng, limit)
    x = s.drawn(lambda shape: np.eye(512)[rng.permutation(512)[: shape[0]]], s.tokens, 512)
    return s.trial(ir.matmul(x, s.weight(dtype, 67, 512)))


def extremes(rng: Generator, dtype: DType) -> Trial:
    """The ends of the codes' range against the ends of int8's, which saturate a 16-bit sum; then
    zeros, an outlier, and magnitudes far from 1."""
    s = Sketch(rng)
    far = 1e15 if dtype in (F32, ir.BF16) else 1e3  # The others may pass through f16.
    signs = [np.resize(pattern, 256) for pattern in ([1], [-1], [1, -1], [0])]
    noise = normal(rng, 4, 256) * [[far], [1 / far], [1], [1]]
    noise[2, 77], noise[3, 32:96] = 500, 0
    batch = np.concatenate([signs, noise])
    operands = s.given(batch), s.given(batch[:1]), s.given(batch[4:5])
    weights = [s.weight(dtype, 5, 256, fill=fill) for fill in (None, 0x00, 0xFF, 0x7F, 0x80)]
    return s.trial(
        *(ir.matmul(x, w) for w in weights[: 5 if dtype.quantized else 1] for x in operands)
    )


def far_scales(rng: Generator, limit: int) -> Trial:
    """MXFP4's scales have the range of an f32, so most of these rows do not fit an f16."""
    s = Sketch(rng, limit)
    blocks = rng.integers(0, 256, (67, 3, ir.MXFP4.block_bytes), np.uint8)
    blocks[..., 0] = blocks[..., 0] % 8 + rng.integers(48, 200, (67, 1))
    w = ir.Weight("w", ir.MXFP4, (67, 96), blocks.reshape(-1))
    return s.trial(ir.matmul(s.floats(s.tokens, 96), ir.constant(w)))


def unpacked(rng: Generator, dtype: DType) -> Trial:
    """Weights that are not uploaded as matrices: a stack, and one that is also cast."""
    s = Sketch(rng)
    columns = whole_blocks(dtype, 67)
    w = s.weight(dtype, 33, columns)
    return s.trial(
        ir.matmul(s.floats(s.tokens, columns), w),
        ir.cast(w, dtype=F32),
        ir.matmul(s.floats(3, 2, columns), s.weight(dtype, 3, 5, columns)),
    )


def by_pool(rng: Generator, dtype: DType) -> Trial:
    s = Sketch(rng)
    columns = whole_blocks(dtype, 67)
    return s.trial(ir.matmul(s.floats(s.tokens, columns), s.pool(dtype, 9, columns)))


def computed(rng: Generator, limit: int) -> Trial:
    """Batches, vectors, and operands that are computed or have a run-time length."""
    s = Sketch(rng, limit)
    t = s.tokens
    turned = ir.transpose(s.floats(35, 33), axes=(1, 0))
    return s.trial(
        ir.matmul(s.floats(t, 2, 7), s.weight(F32, 33, 7)),
        ir.matmul(s.floats(7), s.weight(F32, 33, 7)),
        ir.matmul(ir.narrow(s.floats(t, 41), start=3, stop=38), turned),
        ir.matmul(s.floats(t, 2, 3, 5), s.floats(t, 2, 4, 5)),
        ir.matmul(s.floats(5), s.floats(t, 5)),
        ir.matmul(s.weight(F32, 130, 9), s.floats(3, 9)),
    )


def _normed(s: Sketch, columns: int) -> tuple[Tensor, Tensor]:
    """Rows of very different sizes, so that eps matters to some."""

    def draw(shape: tuple[int, ...]) -> Array:
        return np.asarray(normal(s.rng, *shape) * s.rng.choice([0.03, 1, 30], (shape[0], 1)))

    return s.drawn(draw, s.tokens, columns), s.weight(F32, columns)


def _eps(limit: int) -> float:
    return 1e-5 if limit == 1 else 1e-3


def norm_matmul(rng: Generator, dtype: DType, limit: int, count: int) -> Trial:
    s = Sketch(rng, limit)
    columns = whole_blocks(dtype, {1: 1031, 2: 33, 3: 256}[count])
    weights = [s.weight(dtype, rows, columns) for rows in (33, 64, 7)[:count]]
    inputs = *_normed(s, columns), *weights
    return s.trial(*fused.norm_matmul.apply(inputs, {"eps": _eps(limit)}))


def norm_glu(rng: Generator, dtype: DType, limit: int, shape: tuple[int, int]) -> Trial:
    s = Sketch(rng, limit)
    rows, columns = shape[0], whole_blocks(dtype, shape[1])
    gate, up = (_small(s, dtype, rows, columns) for _ in range(2))
    return s.trial(fused.norm_glu(*_normed(s, columns), gate, up, eps=_eps(limit)))


def activated(rng: Generator, activation: str, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    columns, gain = whole_blocks(dtype, 67), 5 if activation == "clamped" else 1
    gate, up = (ir.constant(layer_weight(rng, dtype, 37, columns, gain)) for _ in range(2))
    inputs = *_normed(s, columns), gate, up
    return s.trial(fused.norm_glu(*inputs, eps=_eps(limit), activation=activation))


def matmul_add(rng: Generator, dtype: DType, limit: int, shape: tuple[int, int]) -> Trial:
    s = Sketch(rng, limit)
    rows, columns = shape[0], whole_blocks(dtype, shape[1])
    x, residual = s.floats(s.tokens, columns), s.floats(s.tokens, rows)
    return s.trial(fused.matmul_add(x, residual, _small(s, dtype, rows, columns)))


def _small(s: Sketch, dtype: DType, rows: int, columns: int) -> Tensor:
    """Its products are near 1, where the gate bends and a residual shows."""
    return ir.constant(layer_weight(s.rng, dtype, rows, columns))


def mixed_norm_matmul(rng: Generator, dtypes: tuple[DType, ...], limit: int) -> Trial:
    s = Sketch(rng, limit)
    weights = [s.weight(dtype, 37 - 8 * i, 256) for i, dtype in enumerate(dtypes)]
    return s.trial(*fused.norm_matmul.apply((*_normed(s, 256), *weights), {"eps": _eps(limit)}))


def mixed_norm_glu(rng: Generator, dtypes: tuple[DType, ...], limit: int) -> Trial:
    s = Sketch(rng, limit)
    gate, up = (_small(s, dtype, 37, 256) for dtype in dtypes)
    return s.trial(fused.norm_glu(*_normed(s, 256), gate, up, eps=_eps(limit)))


_TYPED = {"dtype": WEIGHT_TYPES, "limit": LIMITS}
_MIXES = (
    (ir.Q4_K, ir.Q4_K, ir.Q6_K),
    (ir.Q5_0, ir.F16, ir.Q8_0, ir.F32, ir.IQ4_NL),
    (ir.IQ2_XS, ir.Q2_K, ir.IQ3_S),
)
_PAIRS = (ir.Q4_K, ir.Q6_K), (ir.BF16, ir.Q4_1), (ir.IQ4_XS, ir.MXFP4)

FAMILIES = [
    Family(
        "op/matmul",
        matmul,
        {"dtype": WEIGHT_TYPES, "shape": _SHAPES, "limit": LIMITS},
        rare=((17, 769), 1),
    ),
    Family("op/matmul/sparse", sparse, {"dtype": WEIGHT_TYPES, "limit": (1, 300)}, rare=(300,)),
    Family("op/matmul/extremes", extremes, {"dtype": WEIGHT_TYPES}),
    Family("op/matmul/far_scales", far_scales, {"limit": (1, 300)}),
    Family("op/matmul/unpacked", unpacked, {"dtype": WEIGHT_TYPES}),
    Family("op/matmul/pool", by_pool, {"dtype": WRITABLE}),
    Family("op/matmul/computed", computed, {"limit": LIMITS}),
    Family("op/norm_matmul", norm_matmul, {**_TYPED, "count": (1, 2, 3)}),
    Family("op/norm_matmul/mixed", mixed_norm_matmul, {"dtypes": _MIXES, "limit": LIMITS}),
    Family("op/norm_glu", norm_glu, {**_TYPED, "shape": _FUSED_SHAPES}),
    Family("op/norm_glu/mixed", mixed_norm_glu, {"dtypes": _PAIRS, "limit": LIMITS}),
    Family(
        "op/norm_glu",
        activated,
        {"activation": ACTIVATIONS[1:], "dtype": (F32, ir.F16, ir.Q4_K), "limit": LIMITS},
        picks=[
            ("gelu", ir.Q4_K, 300),
            ("gelu", F32, 1),
            ("sigmoid", ir.F16, 16),
            ("normal", F32, 16),
            ("clamped", ir.Q4_K, 1),
        ],
    ),
    Family("op/matmul_add", matmul_add, {**_TYPED, "shape": _FUSED_SHAPES}),
]
