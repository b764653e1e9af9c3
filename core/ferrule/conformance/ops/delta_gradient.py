"""The gradient of the delta rule."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule.conformance.case import Family
from ferrule.conformance.draws import normal
from ferrule.conformance.ops.spans import counted, positions_in
from ferrule.conformance.recurrences import DECAYS
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import I32, Array
from ferrule.ir.ops.delta_gradient import delta_rule_gradient


def gradient(rng: Generator, shape: tuple[int, int, int], decay: str, limit: int) -> Trial:
    """With the "usual" decay the first head remembers for hundreds of tokens. With a "strong" one,
    some tokens wipe the state."""
    s, (heads, key_width, value_width) = Sketch(rng, limit), shape

    def units(shape: tuple[int, ...]) -> Array:
        x = normal(rng, *shape)
        x /= np.linalg.norm(x, axis=-1, keepdims=True)
        x[3::7], x[4::29] = x[2:-1:7], 0  # A repeated key overwrites what it stored.
        return x

    def decays(shape: tuple[int, ...]) -> Array:
        if decay == "strong":
            return np.asarray(rng.choice([0, 1e-30, 0.5, 0.9, 1], shape))
        return np.asarray(np.exp(-np.geomspace(0.004, 2, heads) * rng.uniform(0, 2, shape)))

    inputs = (
        s.floats(s.tokens, heads, value_width, scale=1e-4),
        counted(s),
        s.drawn(lambda shape: positions_in(shape[0]), s.tokens, dtype=I32),
        *(s.drawn(units, s.tokens, heads, key_width) for _ in "qk"),
        s.floats(s.tokens, heads, value_width),
        s.drawn(decays, s.tokens, heads),
        s.drawn(lambda shape: rng.uniform(-0.1, 1.1, shape).clip(0, 1), s.tokens, heads),
    )
    return s.trial(*delta_rule_gradient.apply(inputs, {}))


_NARROW, _WIDE = ((3, 7, 33), (1, 1, 1), (2, 32, 16)), ((2, 80, 5), (2, 128, 128), (1, 256, 256))
"""Heads, key width and value width."""

FAMILIES = [
    Family(
        "op/delta_rule_gradient",
        gradient,
        {"shape": _NARROW, "decay": DECAYS, "limit": LIMITS},
        picks=[((3, 7, 33), "strong", 16), ((1, 1, 1), "usual", 1), ((2, 32, 16), "usual", 300)],
    ),
    Family(
        "op/delta_rule_gradient",
        gradient,
        {"shape": _WIDE, "decay": DECAYS, "limit": (16,)},
        picks=[((2, 80, 5), "strong", 16), ((2, 128, 128), "usual", 16)],
    ),
]
