"""The router, and the products with the experts that it chooses."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.draws import layer_stack, normal, whole_blocks
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import BF16, F16, F32, I32, MXFP4, Q4_0, Q4_K, Q6_K, Q8_0, Array, DType, Tensor
from ferrule.ir.dtypes import WEIGHT_TYPES
from ferrule.ir.ops import fused
from ferrule.ir.ops.experts import SCORINGS
from ferrule.ir.ops.gates import ACTIVATIONS

_MARGIN = 2.0**-16
"""Sums of score and bias that are closer than this may be rounded into either order."""

Stack = tuple[int, int, int, int]
"""Experts, slots for a token, rows, and columns, which a block format rounds up."""


def _routes(logits: Tensor, bias: list[Tensor], k: int, scoring: str) -> list[Tensor]:
    rules = {"normalize": True, "scale": 2.826}, {"normalize": False, "scale": 1.0}
    attrs = {"k": k, "scoring": scoring}
    return [x for rule in rules for x in ir.route.apply([logits, *bias], attrs | rule)]


def _is_clear(logits: Array, bias: Array, k: int, scoring: str) -> bool:
    """Whether each two of the best experts are either far enough apart, or just the same."""
    powers = np.exp(logits.astype(np.float64))
    sums = powers / (powers.sum() if scoring == "softmax" else 1 + powers) + bias
    ranked = np.argsort(-sums)
    ranked = ranked[sums[ranked] > sums[ranked[k - 1]] - 2 * _MARGIN]
    same = (np.diff(logits[ranked]) == 0) & (np.diff(bias[ranked]) == 0)
    return bool((same | (np.diff(sums[ranked]) < -_MARGIN)).all())


def route(rng: Generator, scoring: str, choice: tuple[int, int], ties: bool, limit: int) -> Trial:
    """With a bias and without. With `ties`, logits and biases have only a few values."""
    s, (experts, k) = Sketch(rng, limit), choice

    def values() -> Array:
        return rng.integers(-1, 2, experts).astype(np.float32) if ties else normal(rng, experts)

    bias = values() / (4 if scoring == "sigmoid" else 8)

    def draw(shape: tuple[int, ...]) -> Array:
        rows = (2 * values() for _ in itertools.count())
        clear = (row for row in rows if _is_clear(row, bias, k, scoring))
        return np.array([*itertools.islice(clear, shape[0])]).reshape(shape)

    logits = s.drawn(draw, s.tokens, experts)
    biased = _routes(logits, [ir.constant(bias)], k, scoring)
    return s.trial(*_routes(logits, [], k, scoring), *biased)


def route_extremes(rng: Generator) -> Trial:
    """Scores that overflow, round to 1, or sum to less than the least divisor; masked experts;
    and a row of NaNs, whose ids must still be in range."""
    s = Sketch(rng)
    logits = normal(rng, 7, 37) * np.array([100, 1, 1, 1, 0, 1, np.nan])[:, None]
    logits += np.array([0, 300, -300, -15, 0, 0, 0])[:, None]
    logits[5, :34] = -np.inf
    given = s.given(logits)
    return s.trial(*(x for scoring in SCORINGS for x in _routes(given, [], 4, scoring)))


def drawn_ids(s: Sketch, experts: int, slots: int) -> Tensor:
    """From run to run: different experts for each slot, as a router gives; one expert for every
    slot of every token; and two experts, at random."""
    kinds = itertools.cycle(("routed", "one", "two"))

    def draw(shape: tuple[int, ...]) -> Array:
        match next(kinds) if shape[0] else None:
            case "routed":
                return np.argsort(s.rng.random((shape[0], experts)))[:, :slots]
            case "two":
                return np.asarray(s.rng.choice([0, experts // 2], shape))
        return np.full(shape, experts - 1)

    return s.drawn(draw, s.tokens, slots, dtype=I32)


def expert_matmul(rng: Generator, dtype: DType, stack: Stack, limit: int) -> Trial:
    s, (experts, slots, rows, columns) = Sketch(rng, limit), stack
    w = s.weight(dtype, experts, rows, whole_blocks(dtype, columns))
    return s.trial(ir.expert_matmul(s.floats(s.tokens, w.width), drawn_ids(s, experts, slots), w))


def expert_sum(rng: Generator, dtype: DType, stack: Stack, limit: int) -> Trial:
    s, (experts, slots, rows, columns) = Sketch(rng, limit), stack
    w = s.weight(dtype, experts, rows, whole_blocks(dtype, columns))
    x, weights = s.floats(s.tokens, slots, w.width), s.floats(s.tokens, slots)
    return s.trial(ir.expert_sum(x, drawn_ids(s, experts, slots), weights, w))


def _gated(s: Sketch, dtypes: tuple[DType, DType], stack: Stack, activation: str) -> Trial:
    experts, slots, rows, columns = stack
    columns, gain = whole_blocks(dtypes[0], columns), 5 if activation == "clamped" else 1
    gate, up = (ir.constant(layer_stack(s.rng, t, experts, rows, columns, gain)) for t in dtypes)
    x, ids = s.floats(s.tokens, columns), drawn_ids(s, experts, slots)
    return s.trial(fused.expert_glu(x, ids, gate, up, activation=activation))


def expert_glu(rng: Generator, dtype: DType, stack: Stack, limit: int) -> Trial:
    return _gated(Sketch(rng, limit), (dtype, dtype), stack, "silu")


def activated(rng: Generator, activation: str, dtypes: tuple[DType, DType], limit: int) -> Trial:
    return _gated(Sketch(rng, limit), dtypes, _ODD, activation)


_ODD, _EVEN, _MANY, _LONG, _SINGLE = _STACKS = (
    (5, 2, 33, 67),
    (8, 3, 64, 256),
    (288, 8, 7, 32),
    (3, 3, 17, 769),
    (2, 1, 129, 1),
)
_STACKED = {"dtype": WEIGHT_TYPES, "stack": _STACKS, "limit": LIMITS}
_CHOICES = (1, 1), (7, 2), (8, 8), (32, 4), (61, 6), (128, 8), (288, 8), (513, 10), (1031, 33)
"""Experts, and how many are chosen."""
_PAIRS = (F32, F32), (MXFP4, MXFP4), (Q4_K, Q6_K), (Q4_0, F16)

FAMILIES = [
    Family(
        "op/route",
        route,
        {"scoring": SCORINGS, "choice": _CHOICES, "ties": (False, True), "limit": LIMITS},
        picks=[
            ("softmax", (7, 2), False, 300),
            ("softmax", (288, 8), True, 16),
            ("softmax", (513, 10), False, 1),
            ("sigmoid", (8, 8), False, 16),
            ("sigmoid", (61, 6), True, 16),
            ("sigmoid", (288, 8), False, 1),
        ],
    ),
    Family("op/route/extremes", route_extremes, {}),
    Family(
        "op/expert_matmul",
        expert_matmul,
        _STACKED,
        picks=[
            (F32, _ODD, 300),
            (F16, _SINGLE, 16),
            (Q8_0, _MANY, 16),
            (Q4_0, _LONG, 1),
            (Q4_K, _EVEN, 300),
            (Q6_K, _ODD, 16),
            (MXFP4, _ODD, 1),
        ],
    ),
    Family(
        "op/expert_sum",
        expert_sum,
        _STACKED,
        picks=[
            (F32, _MANY, 1),
            (BF16, _ODD, 16),
            (Q8_0, _SINGLE, 300),
            (Q4_K, _LONG, 16),
            (ir.Q5_K, _ODD, 1),
            (Q6_K, _EVEN, 1),
            (MXFP4, _ODD, 300),
        ],
    ),
    Family(
        "op/expert_glu",
        expert_glu,
        _STACKED,
        picks=[(F16, _ODD, 300), (Q4_0, _MANY, 300), (Q4_K, _EVEN, 1), (Q8_0, _LONG, 16)],
    ),
    Family(
        "op/expert_glu",
        activated,
        {"activation": ACTIVATIONS, "dtypes": _PAIRS, "limit": LIMITS},
        picks=[("gelu", (Q4_K, Q6_K), 16), ("clamped", (F32, F32), 1)],
    ),
]
