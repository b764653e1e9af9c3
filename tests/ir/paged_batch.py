"""The ragged batches that attention's reference and the CPU's tiers are tested on."""

from ferrule import ir
from ferrule.conformance.paged_batch import PagedBatch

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
