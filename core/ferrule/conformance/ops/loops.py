"""`scan`: counts at and past its bounds, values that swap places, and loops within loops."""

from __future__ import annotations

from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.case import Family
from ferrule.conformance.sketch import LIMITS, Sketch
from ferrule.conformance.trial import Trial
from ferrule.ir import F32, I32, Tensor


def counted(rng: Generator, limit: int) -> Trial:
    """The count changes from run to run, so it cannot be read once."""

    def step(index: Tensor, a: Tensor, b: Tensor, n: Tensor, fixed: Tensor) -> list[Tensor]:
        return [b * 1, a + b + fixed * ir.cast(index, dtype=F32), n * 2 + index]

    s = Sketch(rng, limit)
    counts = iter((3, 100, 2, -1, 0, 1))
    count = s.drawn(lambda _: next(counts), dtype=I32)
    operands = s.floats(s.tokens, 3), s.floats(s.tokens, 3), ir.constant(1), s.weight(F32, 3)
    return s.trial(*ir.loop(step, count, *operands, limit=4))


def nested(rng: Generator) -> Trial:
    def outer(index: Tensor, x: Tensor, step: Tensor) -> tuple[Tensor, ...]:
        return ir.loop(lambda _, x, step: [x + step.reshape(1, 3)], index, x, step, limit=3)

    s = Sketch(rng)
    return s.trial(
        *ir.loop(outer, ir.constant(5), s.floats(s.tokens, 3), s.weight(F32, 3), limit=6)
    )


def with_weights(rng: Generator) -> Trial:
    """A body that multiplies by a weight of its own, and reads a pool."""
    s = Sketch(rng)
    w, x = s.weight(F32, 7, 7), s.floats(s.tokens, 7)

    def step(index: Tensor, x: Tensor, pool: Tensor) -> list[Tensor]:
        return [ir.matmul(x, w) / 3 + ir.gather(pool, index)]

    count = s.ints(1, low=1, high=6)
    return s.trial(*ir.loop(step, count, x, s.pool(F32, 5, 7), limit=5), ir.matmul(x, w))


FAMILIES = [
    Family("op/scan", counted, {"limit": LIMITS}),
    Family("op/scan/nested", nested, {}),
    Family("op/scan/weights", with_weights, {}),
]
