"""The adapter's matrices, as rows of one pool for each layer.

A layer's gradients and moments are pools of the same shape, so an optimizer's step is a few long
element-wise ops, and each pool can live on its layer's device.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ferrule import ir
from ferrule.engine.offload import layer_of
from ferrule.errors import InputError
from ferrule.ir import Array, DType, Graph, Tensor, Weight
from ferrule.train.recipe import Recipe

ROW = 256
"""A whole number of every format's blocks. A matrix starts a row, and is padded with zeros."""

_ROUTER = ".ffn_gate_inp."

Pairs = dict[str, tuple[Array, Array]]


@dataclass(frozen=True)
class Layer:
    number: int
    shapes: Mapping[str, tuple[int, ...]]
    """Of each matrix that it adapts, by name."""
    rank: int

    @cached_property
    def factors(self) -> list[tuple[int, int]]:
        """The shapes of a and then b, for each matrix."""
        pairs = (((self.rank, width), (rows, self.rank)) for rows, width in self.shapes.values())
        return [shape for pair in pairs for shape in pair]

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each factor, and then the end."""
        return [0, *np.cumsum([-(-math.prod(shape) // ROW) for shape in self.factors]).tolist()]

    @property
    def shape(self) -> tuple[int, int]:
        return self.starts[-1], ROW

    def name(self, role: str) -> str:
        return f"blk.{self.number}.{role}"

    def pool(self, role: str, dtype: DType = ir.F32, width: int = ROW) -> Tensor:
        return ir.state(self.name(role), (self.shape[0], width), dtype)

    def stored(self, pool: Tensor, values: Tensor) -> Tensor:
        return ir.scatter(pool, ir.constant(self._every_row), values)

    def factor(self, pool: Tensor, index: int) -> Tensor:
        shape = self.factors[index]
        rows = ir.narrow(pool, start=self.starts[index], stop=self.starts[index + 1], axis=0)
        if math.prod(shape) % ROW:
            flat = rows.reshape(math.prod(rows.type.bounds))
            rows = ir.narrow(flat, start=0, stop=math.prod(shape))
        return rows.reshape(*shape)

    def joined(self, factors: Iterable[Tensor]) -> Tensor:
        parts = []
        for x in factors:
            parts.append(x.reshape(size := math.prod(x.type.bounds)))
            parts += [ir.constant(np.zeros(-size % ROW))] if size % ROW else []
        return ir.concat(*parts).reshape(*self.shape)

    def pack(self, pairs: Pairs) -> Array:
        values = np.zeros(self.shape, np.float32)
        factors = (x for name in self.shapes for x in pairs[name])
        for start, x in zip(self.starts, factors, strict=False):
            values[start:].reshape(-1)[: x.size] = x.reshape(-1)
        return values

    def unpack(self, values: Array) -> Pairs:
        factors = [
            values[start:].reshape(-1)[: math.prod(shape)].reshape(shape)
            for start, shape in zip(self.starts, self.factors, strict=False)
        ]
        return dict(zip(self.shapes, zip(factors[::2], factors[1::2], strict=True), strict=True))

    def fresh(self, seed: int) -> Pairs:
        """As in PEFT. With b at zero, the model starts as it was."""
        pairs = {}
        for name, (rows, width) in self.shapes.items():
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            a = random.uniform(-1, 1, (self.rank, width)) / math.sqrt(width)
            pairs[name] = a, np.zeros((rows, self.rank))
        return pairs

    @cached_property
    def _every_row(self) -> Weight:
        return Weight("", ir.I32, self.shape[:1], ir.I32.encode(np.arange(self.shape[0])))


def choose_layers(graph: Graph, recipe: Recipe) -> list[Layer]:
    """Among the matrices of the blocks that `graph` multiplies by."""
    products = (node.inputs[1].origin for node in graph.nodes if node.op is ir.matmul)
    wholes = (w.within()[0] for w in products if isinstance(w, Weight) and len(w.shape) == 2)
    shapes = {w.name: w.shape for w in wholes if layer_of(w.name) is not None}
    for target in recipe.targets:
        if not any(target in name for name in shapes):
            kinds = ", ".join(sorted({name.split(".")[2] for name in shapes}))
            raise InputError(
                f"The target {target!r:.80} is in the name of no matrix that can be adapted. This "
                f"model's are: {kinds}."
            )
    layers: dict[int, dict[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        wanted = any(x in name for x in recipe.targets) if recipe.targets else _ROUTER not in name
        if wanted and (number := layer_of(name) or 0) >= recipe.freeze_layers:
            layers.setdefault(number, {})[name] = shape
    if not layers:
        raise InputError(f"With freeze_layers={recipe.freeze_layers}, nothing is left to train.")
    return [Layer(number, own, recipe.rank) for number, own in layers.items()]
