"""The products that gradients are made of: `matmul_transposed`, its form for experts, and
`outer_sum`."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.draws import normal, whole_blocks
from ferrule.conformance.ops.experts import Stack, drawn_ids
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import BF16, F16, F32, MXFP4, Q4_0, Q4_K, Q6_K, Q8_0, Array, Dim, DType, Tensor
from ferrule.ir.dtypes import WEIGHT_TYPES, WRITABLE
from ferrule.ir.ops.experts import expert_transposed
from ferrule.ir.ops.products import matmul_transposed, outer_sum


def _slopes(s: Sketch, *shape: int | Dim) -> Tensor:
    """Rows as small as gradients are, among rows of zeros and rows too large for an f16."""

    def draw(shape: tuple[int, ...]) -> Array:
        sizes = s.rng.choice([1e-8, 1e-8, 1e-12, 1, 1e6, 0], (*shape[:-1], 1))
        sizes.flat[:1] = 1e-8
        return np.asarray(normal(s.rng, *shape) * sizes)

    return s.drawn(draw, *shape)


def transposed(rng: Generator, dtype: DType, shape: tuple[int, int], limit: int) -> Trial:
    s = Sketch(rng, limit)
    w = s.weight(dtype, shape[0], whole_blocks(dtype, shape[1]))
    return s.trial(matmul_transposed(_slopes(s, s.tokens, shape[0]), w))


def sparse(rng: Generator, dtype: DType) -> Trial:
    """A result is one weight, so a wrong code cannot hide in the rounding of a long sum."""
    s = Sketch(rng)
    return s.trial(matmul_transposed(s.given(np.eye(35)), s.weight(dtype, 35, 256)))


def far_scales(rng: Generator, limit: int) -> Trial:
    """MXFP4's scales have the range of an f32. One matrix is below an f16's, and one above."""
    s, results = Sketch(rng, limit), []
    for exponent in (90, 160):
        blocks = rng.integers(0, 256, (37, 2, MXFP4.block_bytes), np.uint8)
        blocks[..., 0] = blocks[..., 0] % 8 + exponent
        w = ir.constant(ir.Weight("w", MXFP4, (37, 64), blocks.reshape(-1)))
        results.append(matmul_transposed(s.floats(s.tokens, 37), w))
    return s.trial(*results)


def both_ways(rng: Generator, dtype: DType, limit: int) -> Trial:
    """One upload serves a product, its gradient and a tied embedding."""
    s = Sketch(rng, limit)
    w = s.weight(dtype, 45, whole_blocks(dtype, 40))
    return s.trial(
        ir.matmul(s.floats(s.tokens, w.width), w),
        matmul_transposed(_slopes(s, s.tokens, 45), w),
        ir.gather(w, s.ints(s.tokens, low=0, high=45)),
    )


def by_pool(rng: Generator, dtype: DType, limit: int) -> Trial:
    """An adapter that is being trained is a state."""
    s = Sketch(rng, limit)
    w = s.pool(dtype, 16, whole_blocks(dtype, 67))
    return s.trial(matmul_transposed(_slopes(s, s.tokens, 16), w))


def computed(rng: Generator, limit: int) -> Trial:
    s = Sketch(rng, limit)
    return s.trial(
        matmul_transposed(s.floats(s.tokens, 2, 7), s.weight(F32, 7, 33)),
        matmul_transposed(s.floats(7), s.weight(F32, 7, 33)),
        matmul_transposed(s.floats(s.tokens, 70), s.floats(70, 16)),
    )


def by_experts(rng: Generator, dtype: DType, stack: Stack, limit: int) -> Trial:
    """With a row for each slot, and with one that the slots share."""
    s, (experts, slots, rows, columns) = Sketch(rng, limit), stack
    w, ids = s.weight(dtype, experts, rows, whole_blocks(dtype, columns)), drawn_ids(s, *stack[:2])
    return s.trial(*(expert_transposed(_slopes(s, s.tokens, n, rows), ids, w) for n in (slots, 1)))


def outer(rng: Generator, shape: tuple[int, int], limit: int) -> Trial:
    s = Sketch(rng, limit)
    return s.trial(
        outer_sum(s.floats(s.tokens, shape[0], scale=1e-8), s.floats(s.tokens, shape[1]))
    )


def outer_batches(rng: Generator) -> Trial:
    """Rows along several axes, along a fixed one, and along none."""
    s = Sketch(rng)
    leads: list[tuple[int | Dim, ...]] = [(s.tokens, 3), (1031,), ()]
    return s.trial(*(outer_sum(s.floats(*lead, 5), s.floats(*lead, 9)) for lead in leads))


_SHAPES = (1, 1), (64, 256), (769, 17), (2083, 9), (9, 769)
"""Rows, which are summed over, and columns, which a block format rounds up."""
_ODD, _EVEN, _MANY, _LONG = _STACKS = (
    (5, 2, 33, 67),
    (8, 3, 64, 256),
    (288, 8, 7, 32),
    (3, 3, 769, 17),
)
_OUTERS = (1, 1), (130, 16), (16, 130), (67, 33), (3, 257), (64, 64), (2560, 16)

FAMILIES = [
    Family(
        "op/matmul_transposed",
        transposed,
        {"dtype": WEIGHT_TYPES, "shape": ((31, 127), (129, 65)), "limit": (300,)},
        picks=[
            (F32, (31, 127), 300),
            (F16, (129, 65), 300),
            (Q8_0, (129, 65), 300),
            (Q6_K, (31, 127), 300),
        ],
    ),
    Family(
        "op/matmul_transposed",
        transposed,
        {"shape": _SHAPES, "dtype": (F32, F16, BF16, Q8_0, Q4_K), "limit": LIMITS},
        picks=[
            ((1, 1), F32, 16),
            ((1, 1), Q8_0, 300),
            ((9, 769), F16, 1),
            ((769, 17), BF16, 16),
            ((2083, 9), Q8_0, 1),
            ((64, 256), Q4_K, 16),
        ],
    ),
    Family(
        "op/matmul_transposed/sparse",
        sparse,
        {"dtype": WEIGHT_TYPES},
        picks=[(dtype,) for dtype in (Q4_0, ir.Q5_1, ir.Q5_K, ir.IQ4_NL, ir.Q2_K, ir.IQ2_XS)],
    ),
    Family("op/matmul_transposed/far_scales", far_scales, {"limit": (1, 300)}, picks=[(300,)]),
    Family(
        "op/matmul_transposed/both_ways",
        both_ways,
        {"dtype": WEIGHT_TYPES, "limit": (16,)},
        picks=[(F16, 16), (Q8_0, 16)],
    ),
    Family(
        "op/matmul_transposed/pool",
        by_pool,
        {"dtype": WRITABLE, "limit": (16, 300)},
        picks=[(F32, 300), (Q8_0, 16)],
    ),
    Family("op/matmul_transposed/computed", computed, {"limit": LIMITS}, picks=[(16,)]),
    Family(
        "op/expert_transposed",
        by_experts,
        {"dtype": WEIGHT_TYPES, "stack": (_ODD,), "limit": (16,)},
        picks=[(F16, _ODD, 16), (MXFP4, _ODD, 16)],
    ),
    Family(
        "op/expert_transposed",
        by_experts,
        {"stack": _STACKS, "dtype": (F32, Q8_0, Q4_K), "limit": LIMITS},
        picks=[(_ODD, F32, 300), (_EVEN, Q4_K, 16), (_MANY, Q8_0, 1), (_LONG, Q8_0, 16)],
    ),
    Family(
        "op/outer_sum",
        outer,
        {"shape": _OUTERS, "limit": LIMITS},
        picks=[((1, 1), 1), ((130, 16), 300), ((16, 130), 16), ((67, 33), 300), ((3, 257), 16)],
    ),
    Family("op/outer_sum/batches", outer_batches, {}),
]
