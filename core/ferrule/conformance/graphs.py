"""Seeded random graphs that update states in place. They reuse arena bytes and read a pool on both
sides of its update, so they find a missing barrier or a reordered node."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ferrule import ir
from ferrule.conformance.case import Case
from ferrule.conformance.draws import normal
from ferrule.conformance.sketch import LIMITS
from ferrule.conformance.target import Target
from ferrule.conformance.trial import Trial
from ferrule.ir import Array, Graph, Tensor

_WIDTH = 24


def random_graph(seed: int, limit: int = 8) -> Graph:
    """Values stay bounded, so that rounding does not grow. Some are never used, and some often."""
    rng, tokens = np.random.default_rng(seed), ir.Dim("tokens", limit)
    at = ir.input("at", [tokens], ir.I32)
    pools = [ir.state(name, (limit + 2, _WIDTH)) for name in ("first", "second")]
    values = [ir.input(name, (tokens, _WIDTH)) for name in ("x", "y")]
    gain, w = ir.constant(normal(rng, _WIDTH)), ir.constant(normal(rng, _WIDTH, _WIDTH) / 8)

    def step(index: Tensor, a: Tensor, b: Tensor, fixed: Tensor, w: Tensor) -> list[Tensor]:
        wide = ir.concat(a, ir.matmul(b, w), fixed).reshape(tokens, 3, _WIDTH)
        total = ir.sin(ir.reduce_sum(wide, axis=1) / 3 + ir.cast(index, dtype=ir.F32))
        return [total.reshape(tokens, _WIDTH), ir.cos(a)]

    def update(a: Tensor) -> list[Tensor]:
        which = rng.integers(2)
        old = ir.gather(pools[which], at)
        pools[which] = ir.scatter(pools[which], at, a)
        return [old, ir.gather(pools[which], at)]

    moves: list[Callable[[Tensor, Tensor], Sequence[Tensor]]] = [
        lambda a, b: [ir.sin(a * b)],
        lambda a, b: [a.reshape(tokens, 4, 6).reshape(tokens, _WIDTH)],
        lambda a, b: [ir.narrow(ir.concat(a, b, a), start=12, stop=36)],
        lambda a, b: [ir.cos(a + ir.matmul(b, w))],
        lambda a, b: [ir.sin(ir.matmul(ir.rms_norm(a, gain, eps=0.5), w)), ir.cos(b)],
        lambda a, b: [ir.cos(a - ir.reduce_max(b))],
        lambda a, b: ir.loop(step, ir.constant(rng.integers(4)), a, b, a, w, limit=3),
        lambda a, b: update(a),
    ]
    for _ in range(25):
        a, b = (values[i] for i in rng.integers(len(values), size=2))
        values.extend(moves[rng.integers(len(moves))](a, b))
    chosen = [*rng.integers(len(values), size=4), -1]
    return Graph({f"out{n}": values[i] for n, i in enumerate(chosen)}, pools)


def random_steps(seed: int, limit: int = 8) -> Iterator[dict[str, Array]]:
    rng = np.random.default_rng(seed)
    for length in (limit, 0, min(limit, 3), limit):
        at = rng.permutation(limit + 2)[:length].astype(np.int32)
        yield {"x": normal(rng, length, _WIDTH), "y": normal(rng, length, _WIDTH), "at": at}


def _check(seed: int, target: Target) -> None:
    limit = LIMITS[seed % len(LIMITS)]
    graph = random_graph(seed, limit)
    Trial([(graph, inputs) for inputs in random_steps(seed, limit)], whole=True).check(target)


CASES = [Case(f"graph/random/seed{n}", partial(_check, n), n < 18) for n in range(120)]
