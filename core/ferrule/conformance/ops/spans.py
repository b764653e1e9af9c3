"""Attention among the tokens of a batch, and its gradient."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.draws import normal
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import I32, Array, Tensor
from ferrule.ir.ops.spans import span_attention, span_attention_gradient

Heads = tuple[int, int, int, int]
"""KV heads, the query heads of each, and the widths of a key and of a value."""

MASKS = "causal", "window", "both_ways", "any"
"""In "any", spans are in no order, and some are empty, backward or past either end."""


def counted(s: Sketch) -> Tensor:
    return s.drawn(lambda shape: np.arange(shape[0]), s.tokens, dtype=I32)


def positions_in(tokens: int) -> Array:
    """An even number of tokens is one sequence. An odd one is three, of which one is a token."""
    rows = np.arange(tokens)
    starts = np.isin(rows, [0, tokens // 3, tokens // 3 + 1] if tokens % 2 else [0])
    return np.asarray(rows - np.maximum.accumulate(rows * starts))


def spans(s: Sketch, mask: str) -> list[Tensor]:
    """`rows`, `firsts` and `ends`."""

    def draw(side: int, shape: tuple[int, ...]) -> Array:
        (tokens,) = shape
        if mask == "any":
            edges = s.rng.integers(-3, tokens + 4, tokens)
            edges[2::11] = 2**31 - 1 if side else -(2**31)
            return edges
        rows = np.arange(tokens)
        firsts = rows - positions_in(tokens)
        if side:
            return np.searchsorted(firsts, firsts, "right") if mask == "both_ways" else rows + 1
        return np.maximum(firsts, rows - s.tokens.limit // 5) if mask == "window" else firsts

    return [counted(s), *(s.drawn(partial(draw, side), s.tokens, dtype=I32) for side in (0, 1))]


def _inputs(s: Sketch, heads: Heads, mask: str, sinks: bool) -> list[Tensor]:
    kv_heads, group, key_width, value_width = heads

    def queries(shape: tuple[int, ...]) -> Array:
        """For some, `exp` of a score overflows."""
        return np.asarray(normal(s.rng, *shape) * s.rng.choice([1, 1, 1, 4, 60], (*shape[:2], 1)))

    q = s.drawn(queries, s.tokens, kv_heads * group, key_width)
    k, v = (s.floats(s.tokens, kv_heads, width) for width in (key_width, value_width))
    sunk = np.resize([1.5, -2, 100, -100, 0], kv_heads * group)
    return [q, k, v, *spans(s, mask), *[ir.constant(sunk)] * sinks]


def forward(rng: Generator, heads: Heads, mask: str, sinks: bool, limit: int) -> Trial:
    s = Sketch(rng, limit)
    return s.trial(span_attention(*_inputs(s, heads, mask, sinks), scale=heads[2] ** -0.5))


def backward(rng: Generator, heads: Heads, mask: str, sinks: bool, limit: int) -> Trial:
    s = Sketch(rng, limit)
    dy = s.floats(s.tokens, heads[0] * heads[1], heads[3], scale=1e-8)
    inputs = dy, *_inputs(s, heads, mask, sinks)
    return s.trial(*span_attention_gradient.apply(inputs, {"scale": heads[2] ** -0.5}))


_ONE, _ODD, _USUAL = (1, 1, 1, 1), (1, 3, 7, 19), (2, 1, 64, 64)
_GROUPED, _UNEVEN, _WIDEST = (2, 4, 128, 128), (3, 2, 72, 40), (1, 2, 512, 512)

FAMILIES = [
    family
    for name, build in [("span_attention", forward), ("span_attention_gradient", backward)]
    for family in (
        Family(
            f"op/{name}",
            build,
            {"heads": (_ONE, _ODD), "mask": MASKS, "sinks": (False, True), "limit": LIMITS[:2]},
            picks=[(_ONE, "causal", True, 1), (_ODD, "any", False, 16)],
        ),
        Family(
            f"op/{name}/long",
            partial(build, limit=300),
            {"heads": (_ODD, _USUAL), "mask": MASKS, "sinks": (True,)},
            picks=[(_ODD, "window", True), (_USUAL, "causal", True)],
        ),
        Family(
            f"op/{name}/wide",
            partial(build, limit=16, sinks=False),
            {"heads": (_GROUPED, _UNEVEN, _WIDEST), "mask": MASKS},
            picks=[(_GROUPED, "causal"), (_UNEVEN, "both_ways"), (_WIDEST, "any")],
        ),
    )
]
