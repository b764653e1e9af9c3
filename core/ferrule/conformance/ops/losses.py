"""The loss of a language model."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule.conformance.case import Family
from ferrule.conformance.draws import normal
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import I32
from ferrule.ir.ops.losses import cross_entropy


def usual(rng: Generator, width: int, limit: int) -> Trial:
    s = Sketch(rng, limit)
    inputs = s.floats(s.tokens, width, scale=4), s.ints(s.tokens, low=-1, high=width + 1)
    return s.trial(*cross_entropy.apply(inputs, {}))


def extremes(rng: Generator) -> Trial:
    """Logits whose `exp` overflows or underflows, equal ones, a certain token that is right and one
    that is wrong, and targets at and past both ends."""
    s = Sketch(rng)
    logits = normal(rng, 8, 1031) * np.array([100, 1, 1, 0, 1, 1, 1, 1])[:, None]
    logits += np.array([0, 300, -300, 0, 0, 0, 0, 0])[:, None]
    logits[4:6, -1] = 200
    targets = s.given([5, 0, 1030, 7, 1030, 3, -100, 2**31 - 1], I32)
    return s.trial(*cross_entropy.apply([s.given(logits), targets], {}))


FAMILIES = [
    Family(
        "op/cross_entropy",
        usual,
        {"width": (1, 7, 256, 1031, 4099), "limit": LIMITS},
        picks=[(1, 16), (7, 300), (256, 16), (4099, 1)],
    ),
    Family("op/cross_entropy/extremes", extremes, {}),
]
