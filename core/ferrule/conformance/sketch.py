"""Builds an op's trial: one graph over a run-time length, and inputs for several lengths."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ferrule import ir
from ferrule.conformance.draws import normal, random_weight
from ferrule.conformance.trial import Trial
from ferrule.ir import F32, I32, Array, Dim, DType, Tensor

LENGTHS = {1: (1, 0, 1), 16: (7, 16, 0, 1, 9), 300: (129, 300, 1, 0, 33, 64)}
"""For each limit, the lengths that are run. A backend picks its kernels by the limit."""
LIMITS = tuple(LENGTHS)

Draw = Callable[[tuple[int, ...]], ArrayLike]


class Sketch:
    def __init__(self, rng: np.random.Generator, limit: int = 16) -> None:
        self.rng = rng
        self.tokens = Dim("tokens", limit)
        self._draws: dict[str, Draw] = {}
        self._pools: dict[str, Array] = {}

    def drawn(self, draw: Draw, *shape: int | Dim, dtype: DType = F32) -> Tensor:
        """An input, whose values `draw` gives for each run's shape."""
        name = f"in{len(self._draws)}"
        self._draws[name] = draw
        return ir.input(name, shape, dtype)

    def floats(self, *shape: int | Dim, scale: ArrayLike = 1) -> Tensor:
        return self.drawn(lambda shape: normal(self.rng, *shape) * np.asarray(scale), *shape)

    def ints(self, *shape: int | Dim, low: int = -9, high: int = 10) -> Tensor:
        return self.drawn(lambda shape: self.rng.integers(low, high, shape), *shape, dtype=I32)

    def values(self, dtype: DType, *shape: int | Dim) -> Tensor:
        return self.ints(*shape) if dtype is I32 else self.floats(*shape)

    def given(self, values: ArrayLike, dtype: DType = F32) -> Tensor:
        return self.drawn(lambda _: values, *np.shape(values), dtype=dtype)

    def distinct(self, below: int, *shape: int | Dim) -> Tensor:
        def draw(shape: tuple[int, ...]) -> Array:
            return self.rng.choice(below, shape, replace=False)

        return self.drawn(draw, *shape, dtype=I32)

    def weight(self, dtype: DType, *shape: int, fill: int | None = None) -> Tensor:
        if dtype is I32:
            return ir.constant(self.rng.integers(-9, 10, shape))
        return ir.constant(random_weight(self.rng, dtype, *shape, fill=fill))

    def pool(self, dtype: DType, first: int | Dim, *rest: int, length: int = 0) -> Tensor:
        """A state full of random values. `length` is that of a first axis that is a `Dim`."""
        name = f"pool{len(self._pools)}"
        self._pools[name] = normal(self.rng, length if isinstance(first, Dim) else first, *rest)
        return ir.state(name, (first, *rest), dtype)

    def trial(self, *results: Tensor, lengths: Sequence[int] = ()) -> Trial:
        outputs = {f"out{i}": x for i, x in enumerate(results) if not x.pool}
        graph = ir.Graph(outputs, [x for x in results if x.pool])
        lengths = lengths or (LENGTHS[self.tokens.limit] if self.tokens in graph.dims else (0, 0))
        steps = [(graph, self._inputs(graph, length)) for length in lengths]
        return Trial(steps, self._pools)

    def _inputs(self, graph: ir.Graph, length: int) -> dict[str, Array]:
        return {
            name: np.asarray(
                self._draws[name](x.type.resolve({self.tokens.name: length})),
                np.int32 if x.dtype is I32 else np.float32,
            )
            for name, x in graph.inputs.items()
        }
