"""A ragged batch of queries over sequences on shuffled pages, with NaN in every unused slot."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ferrule import ir
from ferrule.conformance.draws import normal
from ferrule.engine.cache import PAGES
from ferrule.ir import Array

PER_TOKEN = ("q", "sequences", "positions", "ends")


@dataclass(frozen=True)
class PagedBatch:
    spans: tuple[tuple[int, int], ...] = ((131, 3), (1, 1), (20, 20), (260, 1))
    """For each sequence, its cached keys and how many of its last tokens are queries."""
    key_width: int = 64
    value_width: int = 64
    key_type: ir.DType = ir.F16
    value_type: ir.DType = ir.F16
    kv_heads: int = 2
    group: int = 3
    page_size: int = 16
    window: int = 0
    causal: bool = True
    sinks: tuple[float, ...] = ()
    """Repeated over the heads. With any, the op is `sink_attention`."""

    @property
    def scale(self) -> float:
        return float(self.key_width**-0.5)

    def inputs(self, seed: int | np.random.Generator = 7) -> dict[str, Array]:
        """`k` and `v` have a row for each slot. Page table entries past a sequence's end are -1."""
        rng = np.random.default_rng(seed)
        lengths = [length for length, _ in self.spans]
        counts = [-(-length // self.page_size) for length in lengths]
        free = list(rng.permutation(sum(counts) + 1))
        table = np.full((len(counts), max(counts) + 1), -1)
        slots = len(free) * self.page_size
        k = np.full((slots, self.kv_heads, self.key_width), np.nan, np.float32)
        v = np.full((slots, self.kv_heads, self.value_width), np.nan, np.float32)
        rows = []
        for sequence, (length, queries) in enumerate(self.spans):
            table[sequence, : counts[sequence]] = [free.pop() for _ in range(counts[sequence])]
            at = self.slots(table[sequence], length)
            k[at], v[at] = normal(rng, *k[at].shape), normal(rng, *v[at].shape)
            for position in range(length - queries, length):
                rows.append((sequence, position, position + 1 if self.causal else length))
        q = normal(rng, len(rows), self.kv_heads * self.group, self.key_width)
        columns = np.array(rows, np.int32).T.copy()
        given = dict(zip(PER_TOKEN, (q, *columns), strict=True))
        return {**given, "table": table.astype(np.int32), "k": k, "v": v}

    def slots(self, pages: Array, length: int) -> Array:
        at = np.arange(length)
        return np.asarray(pages[at // self.page_size] * self.page_size + at % self.page_size)

    def graph(self, inputs: Mapping[str, Array]) -> ir.Graph:
        """Writes `k` and `v` to the cache, and attends over it."""
        pools = []
        for name, dtype in (("k", self.key_type), ("v", self.value_type)):
            slots, heads, width = shape = inputs[name].shape
            pages = slots // self.page_size
            pool = ir.state(f"{name}_pool", (pages, heads, self.page_size, width), dtype)
            pools.append(ir.cache_write(pool, ir.input(name, shape), ir.constant(range(slots))))
        return self._attend(len(inputs["q"]), inputs["table"].shape, pools)

    def graph_over_pools(self, inputs: Mapping[str, Array], limit: int) -> ir.Graph:
        """Attention alone, over states that already hold `pools(inputs)`."""
        pools = [
            ir.state(name, (PAGES, self.kv_heads, self.page_size, inputs[name].shape[-1]), dtype)
            for name, dtype in (("k", self.key_type), ("v", self.value_type))
        ]
        sequences, pages = inputs["table"].shape
        return self._attend(limit, (ir.Dim("sequences", sequences + 1), pages), pools)

    def pools(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: inputs[name].reshape(-1, self.page_size, *inputs[name].shape[1:]).swapaxes(1, 2)
            for name in ("k", "v")
        }

    def _attend(
        self, limit: int, table_shape: tuple[int | ir.Dim, ...], pools: list[ir.Tensor]
    ) -> ir.Graph:
        tokens = ir.Dim("tokens", limit)
        q = ir.input("q", (tokens, self.kv_heads * self.group, self.key_width))
        sequences, positions, ends = (ir.input(name, [tokens], ir.I32) for name in PER_TOKEN[1:])
        table, (keys, values) = ir.input("table", table_shape, ir.I32), pools
        inputs = [q, sequences, positions, ends, table, keys, values]
        if self.sinks:
            inputs.append(ir.constant(np.resize(np.array(self.sinks, float), q.type.bounds[1])))
        op = ir.sink_attention if self.sinks else ir.attention
        (out,) = op.apply(inputs, {"scale": self.scale, "window": self.window})
        return ir.Graph({"out": out})


def only(inputs: Mapping[str, Array], rows: slice | list[int] | Array) -> dict[str, Array]:
    """The same cache, with only these queries."""
    return {**inputs, **{name: inputs[name][rows] for name in PER_TOKEN}}
