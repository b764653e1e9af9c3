"""A recurrent op over a pool of states: its graph, and inputs for any runs of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from ferrule import ir
from ferrule.conformance.draws import normal
from ferrule.engine.cache import STATES
from ferrule.ir import I32, Array, Dim, Graph, Tensor

DECAYS = "usual", "strong"

_MOST_RUNS = 8


class Run(NamedTuple):
    length: int
    position: int
    """That of its first token."""
    source: int
    target: int

    @staticmethod
    def inputs(runs: Sequence[Run]) -> dict[str, Array]:
        columns = {
            "runs": [index for index, run in enumerate(runs) for _ in range(run.length)],
            "positions": [run.position + at for run in runs for at in range(run.length)],
            "sources": [run.source for run in runs],
            "targets": [run.target for run in runs],
        }
        return {name: np.array(column, np.int32) for name, column in columns.items()}


class Recurrence(Protocol):
    def graph(self, rng: Generator, limit: int) -> Graph:
        """It has the state "pool" and the output "y". `rng` gives its constants."""

    def pool(self, rng: Generator, slots: int) -> Array: ...

    def tokens(self, rng: Generator, count: int) -> dict[str, Array]:
        """The inputs that have values for each token."""


def _batch(tokens: Dim) -> list[Tensor]:
    runs = Dim("runs", min(tokens.limit, _MOST_RUNS))
    lengths = {"runs": tokens, "positions": tokens, "sources": runs, "targets": runs}
    return [ir.input(name, [length], I32) for name, length in lengths.items()]


@dataclass(frozen=True)
class Convolution:
    channels: int
    taps: int

    def graph(self, rng: Generator, limit: int) -> Graph:
        tokens = Dim("tokens", limit)
        pool = ir.state("pool", [STATES, self.taps - 1, self.channels])
        x, w = ir.input("x", [tokens, self.channels]), normal(rng, self.channels, self.taps)
        pool, y = ir.causal_conv.apply([pool, *_batch(tokens), x, ir.constant(w)], {})
        return Graph({"y": y}, [pool])

    def pool(self, rng: Generator, slots: int) -> Array:
        return normal(rng, slots, self.taps - 1, self.channels)

    def tokens(self, rng: Generator, count: int) -> dict[str, Array]:
        x = normal(rng, count, self.channels)
        x[:, 1::17] *= 100  # The SiLU's `exp` overflows.
        return {"x": x}


@dataclass(frozen=True)
class DeltaNet:
    heads: int
    key_width: int
    value_width: int
    decay: str = "usual"
    """In "usual", the first head remembers for hundreds of tokens, and the last for one or two. In
    "strong", some tokens wipe the state: their decay underflows, and its reciprocal overflows."""
    eps: float = 1e-6

    def graph(self, rng: Generator, limit: int) -> Graph:
        tokens = Dim("tokens", limit)
        pool = ir.state("pool", [STATES, self.heads, self.key_width, self.value_width])
        each = [ir.input(name, [tokens, *shape]) for name, shape in self._shapes().items()]
        rate = -np.geomspace(0.004 if self.decay == "usual" else 1, 2, self.heads)
        fixed = ir.constant(rate), ir.constant(normal(rng, self.heads))
        pool, y = ir.delta_net.apply([pool, *_batch(tokens), *each, *fixed], {"eps": self.eps})
        return Graph({"y": y}, [pool])

    def pool(self, rng: Generator, slots: int) -> Array:
        return normal(rng, slots, self.heads, self.key_width, self.value_width) / 4

    def tokens(self, rng: Generator, count: int) -> dict[str, Array]:
        given = {name: normal(rng, count, *shape) for name, shape in self._shapes().items()}
        for name in ("q", "k"):  # For some, eps matters.
            given[name] *= rng.choice([0.001, 1, 1, 30], (count, self.heads, 1))
        given["k"][3::7] = given["k"][2:-1:7]  # A repeated key overwrites what it stored.
        given["k"][4::29] = 0
        given["beta"] *= 2
        if self.decay == "strong":
            given["alpha"] += rng.choice([-100, -4, -4, -4, 100], (count, self.heads))
        return given

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        keys, heads = (self.heads, self.key_width), (self.heads,)
        values = self.heads, self.value_width
        return {"q": keys, "k": keys, "v": values, "alpha": heads, "beta": heads}
