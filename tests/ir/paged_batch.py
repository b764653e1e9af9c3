"""A ragged batch of queries over sequences on shuffled pages, with NaN in every unused slot."""

from dataclasses import dataclass

import numpy as np

from ferrule import ir
from tests.ir.weights import normal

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

    @property
    def scale(self):
        return self.key_width**-0.5

    def inputs(self):
        """Page table entries past a sequence's end are -1."""
        rng = np.random.default_rng(7)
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

    def slots(self, pages, length):
        at = np.arange(length)
        return pages[at // self.page_size] * self.page_size + at % self.page_size

    def graph(self, inputs):
        tokens = ir.Dim("tokens", len(inputs["q"]))
        q = ir.input("q", (tokens, *inputs["q"].shape[1:]))
        indices = [ir.input(name, [tokens], ir.I32) for name in PER_TOKEN[1:]]
        table = ir.input("table", inputs["table"].shape, ir.I32)
        pools = []
        for name, dtype in (("k", self.key_type), ("v", self.value_type)):
            slots, heads, width = shape = inputs[name].shape
            pages = slots // self.page_size
            pool = ir.state(f"{name}_pool", (pages, heads, self.page_size, width), dtype)
            pools.append(ir.cache_write(pool, ir.input(name, shape), ir.constant(range(slots))))
        out = ir.attention(q, *indices, table, *pools, scale=self.scale, window=self.window)
        return ir.Graph({"out": out})


BATCHES = {
    **{
        f"{key}-{value}": PagedBatch(key_type=key, value_type=value)
        for key in ir.dtypes.WRITABLE
        for value in ir.dtypes.WRITABLE
    },
    **{
        f"head{key}x{value}": PagedBatch(((140, 2), (9, 9)), key, value, kv_heads=1)
        for key, value in (
            *((width, width) for width in (1, 7, 80, 96, 128, 256, 511, 512)),
            *((192, 128), (33, 65)),
        )
    },
    "head512-q8_0": PagedBatch(((140, 2),), 512, 512, ir.Q8_0, ir.Q8_0),
    **{f"group{n}": PagedBatch(group=n, kv_heads=1 + (n < 3)) for n in (1, 2, 7, 16, 49)},
    **{f"page{n}": PagedBatch(page_size=n, kv_heads=1) for n in (1, 3, 37, 128, 300)},
    **{f"window{n}": PagedBatch(window=n) for n in (1, 5, 128, 130)},
    "span": PagedBatch(causal=False),
    "span-window": PagedBatch(causal=False, window=6),
    "segment-edges": PagedBatch(((127, 1), (128, 1), (129, 2), (257, 3))),
    "prefill": PagedBatch(((150, 150),), 32, 32, kv_heads=1),
}
