"""Reductions and `top_k`."""

from __future__ import annotations

from functools import partial

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import F32, I32, DType
from ferrule.ir.tensor import OPS

_WIDTHS = (1, 7, 32, 33, 127, 257, 4099)
_SPECIAL = (
    (-np.inf, -np.inf, -np.inf),
    (1, np.inf, -np.inf),
    (np.nan, 2, 1),
    (-3, -1, np.nan),
    (-0.0, 0, -0.0),
)


def reduction(name: str, rng: Generator, dtype: DType, limit: int) -> Trial:
    s = Sketch(rng, limit)
    x, fixed = s.values(dtype, s.tokens, 3, 13), s.values(dtype, 2, 131, 5)
    results = [OPS[name](y, axis=axis) for y in (x, fixed) for axis in (0, 1, -1)]
    return s.trial(*results, OPS[name](s.values(dtype, s.tokens)))


def row_reduction(name: str, rng: Generator, dtype: DType) -> Trial:
    """One row is all negative, which shows a maximum that starts from zero."""
    s = Sketch(rng)
    offsets = np.array([[0], [-200], [200]])
    rows = [s.given(rng.normal(offsets, 30, (3, width)), dtype) for width in _WIDTHS]
    return s.trial(*map(OPS[name], rows))


def special_reduction(name: str, rng: Generator) -> Trial:
    s = Sketch(rng)
    return s.trial(OPS[name](s.given(_SPECIAL)))


def top_k(rng: Generator, width: int, limit: int, values: str) -> Trial:
    s = Sketch(rng, limit)
    x = s.floats(s.tokens, width)
    if values == "ties":
        x = s.drawn(lambda shape: rng.integers(-9, 0, shape), s.tokens, width)
    return s.trial(*(ir.top_k(x, k=k) for k in sorted({1, min(width, 8), min(width, 23)})))


def long_top_k(rng: Generator) -> Trial:
    s = Sketch(rng)
    return s.trial(ir.top_k(s.floats(2, 1, 4099), k=40), ir.top_k(s.floats(67), k=67))


def special_top_k(rng: Generator) -> Trial:
    """A NaN comes last."""
    s = Sketch(rng)
    return s.trial(ir.top_k(s.given(_SPECIAL), k=3))


def vocabulary_top_k(rng: Generator, values: str) -> Trial:
    """Rows as long as a model's logits, of a length that no tile divides."""
    s, width = Sketch(rng), 50257
    x = rng.normal(0, 3, (2, width))
    if values == "ties":
        x[0], x[1] = x[0].round(), 0.0 * x[1]  # Zeros of both signs.
    elif values == "special":
        x[0, rng.choice(width, 90, replace=False)] = np.repeat([np.nan, np.inf, -np.inf], 30)
        x[1] = np.nan
        x[1, rng.choice(width, 40, replace=False)] = np.repeat([-np.inf, -1], 20)
    else:  # The winners crowd together: at the end, or a fixed stride apart.
        x[0].sort()
        x[1, np.arange(width) % 3144 < 8] += 100
    return s.trial(ir.top_k(s.given(x), k=128))


def most_top_k(rng: Generator) -> Trial:
    """Nearly a whole sort, and more results than a work group has threads."""
    s = Sketch(rng)
    x = s.given(np.where(rng.random((2, 700)) < 0.1, np.nan, rng.integers(-99, 99, (2, 700))))
    return s.trial(ir.top_k(x, k=300), ir.top_k(x, k=700))


FAMILIES = [
    Family("op/top_k", top_k, {"width": (1, 23, 288), "limit": LIMITS, "values": ("any", "ties")}),
    Family("op/top_k/long", long_top_k, {}),
    Family("op/top_k/special", special_top_k, {}),
    Family("op/top_k/vocabulary", vocabulary_top_k, {"values": ("ties", "special", "crowded")}),
    Family("op/top_k/most", most_top_k, {}),
]
for _name in ("reduce_sum", "reduce_max"):
    FAMILIES += [
        Family(f"op/{_name}", partial(reduction, _name), {"dtype": (F32, I32), "limit": LIMITS}),
        Family(f"op/{_name}/rows", partial(row_reduction, _name), {"dtype": (F32, I32)}),
        Family(f"op/{_name}/special", partial(special_reduction, _name), {}),
    ]
