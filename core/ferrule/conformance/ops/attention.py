"""Attention over paged caches: head sizes, cache types, groups, pages, masks and long contexts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ferrule.conformance.case import FINE_CACHES, Family
from ferrule.conformance.draws import whole_blocks
from ferrule.conformance.paged_batch import PagedBatch, only
from ferrule.conformance.sketch import LIMITS
from ferrule.conformance.trial import Trial
from ferrule.ir import F16, F32, Q4_0, Q8_0, Array, DType
from ferrule.ir.dtypes import WRITABLE

_SPANS = {
    1: ((1, 1), (33, 1), (128, 1), (257, 1)),
    16: ((131, 3), (1, 1), (9, 9), (64, 2), (33, 1)),
    300: ((66, 66), (1, 1), (140, 19)),
}
"""For each limit of the batch: decode, a few tokens of many sequences, and prefill."""

_HEADS = ((64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (512, 512), (7, 33))

_LAYOUTS: dict[str, dict[str, Any]] = {
    **{f"group{n}": {"group": n, "kv_heads": 3 if n < 3 else 1} for n in (1, 7, 16)},
    **{f"page{n}": {"page_size": n} for n in (1, 37, 300)},
    **{f"window{n}": {"window": n} for n in (1, 5, 64)},
    "span": {"causal": False},
    "span_window": {"causal": False, "window": 6},
}

_SINKS = 0.5, 4, -200, 200, -1.5, 2
"""The `exp` of two is out of range unless the largest score is taken off."""


def _batch(limit: int, dtype: DType) -> PagedBatch:
    return PagedBatch(_SPANS[limit], 32, 32, dtype, dtype, page_size=32)


def _trial(rng: Generator, batch: PagedBatch, inputs: Mapping[str, Array], limit: int) -> Trial:
    """Runs all the queries, then a few in another order, then none."""
    graph, count = batch.graph_over_pools(inputs, limit), len(inputs["q"])
    rows = [np.arange(count)[start : start + limit] for start in range(0, count, limit)]
    rows += [rng.permutation(count)[: min(limit, 5)], np.arange(0)]
    return Trial([(graph, only(inputs, chosen)) for chosen in rows], batch.pools(inputs))


def heads(rng: Generator, keys: DType, values: DType, widths: tuple[int, int], limit: int) -> Trial:
    batch = replace(
        _batch(limit, keys),
        key_width=whole_blocks(keys, widths[0]),
        value_width=whole_blocks(values, widths[1]),
        value_type=values,
        kv_heads=2 if widths[0] < 128 else 1,
        group=2,
    )
    return _trial(rng, batch, batch.inputs(rng), limit)


def layout(rng: Generator, layout: str, dtype: DType, limit: int) -> Trial:
    batch = replace(_batch(limit, dtype), **_LAYOUTS[layout])
    return _trial(rng, batch, batch.inputs(rng), limit)


def long(rng: Generator, limit: int, window: int) -> Trial:
    """Long enough to split the keys. Pages behind the window are gone."""
    length, queries = 2100, min(limit, 18) if limit > 1 else 2
    batch = replace(_batch(limit, F16), spans=((length, queries),), window=window, kv_heads=1)
    inputs = batch.inputs(rng)
    if window:
        inputs["table"][0, : (length - queries - window + 1) // batch.page_size] = -1
    return _trial(rng, batch, inputs, limit)


def full_batch(rng: Generator) -> Trial:
    batch = replace(_batch(300, F16), spans=((257, 257), (43, 43)), kv_heads=1, group=2)
    return _trial(rng, batch, batch.inputs(rng), 300)


def blind(rng: Generator, limit: int) -> Trial:
    """Tokens that see no key give zeros."""
    batch = replace(_batch(limit, F16), window=5)
    inputs = batch.inputs(rng)
    inputs["ends"][[0, 1, -1]] = 0, -3, 10
    return _trial(rng, batch, inputs, limit)


def large_scores(rng: Generator, limit: int, sign: str) -> Trial:
    """Scores near 300 or -300, whose `exp` is out of range unless the largest is taken off."""
    batch = _batch(limit, F32)
    inputs = batch.inputs(rng)
    inputs["k"][..., 0] = 40
    inputs["q"][..., 0] = 40 if sign == "positive" else -40
    return _trial(rng, batch, inputs, limit)


def sinks(rng: Generator, dtype: DType, width: int, window: int, limit: int) -> Trial:
    """Pages behind the window are gone, and one token sees only its sinks."""
    width = whole_blocks(dtype, width)
    batch = replace(
        _batch(limit, dtype), key_width=width, value_width=width, window=window, sinks=_SINKS
    )
    inputs = batch.inputs(rng)
    inputs["ends"][1] = 0
    for pages, (length, queries) in zip(inputs["table"], batch.spans, strict=True):
        pages[: max(length - queries - window + 1, 0) // batch.page_size if window else 0] = -1
    return _trial(rng, batch, inputs, limit)


def long_sinks(rng: Generator, limit: int) -> Trial:
    """A kernel that splits the keys must count a sink once."""
    batch = replace(_batch(limit, F16), spans=((2100, 2),), kv_heads=1, sinks=(8, 6.5, 0))
    return _trial(rng, batch, batch.inputs(rng), limit)


_TYPES = {"keys": WRITABLE, "values": WRITABLE}
_SIGNS = "positive", "negative"

FAMILIES = [
    Family("op/attention", heads, {**_TYPES, "widths": _HEADS, "limit": LIMITS}),
    Family("op/attention", layout, {"layout": [*_LAYOUTS], "dtype": FINE_CACHES, "limit": LIMITS}),
    Family(
        "op/attention",
        layout,
        {"layout": [*_LAYOUTS], "dtype": (Q4_0,), "limit": LIMITS},
        picks=[("window5", Q4_0, 16)],
    ),
    Family("op/attention/long", long, {"limit": LIMITS, "window": (0, 1000)}),
    Family("op/attention/full_batch", full_batch, {}),
    Family("op/attention/blind", blind, {"limit": LIMITS}),
    Family("op/attention/large_scores", large_scores, {"limit": LIMITS, "sign": _SIGNS}),
    Family(
        "op/sink_attention",
        sinks,
        {"dtype": WRITABLE, "width": (64, 80, 512), "window": (0, 5, 128), "limit": LIMITS},
        picks=[(F32, 80, 5, 16), (F16, 64, 128, 300), (Q8_0, 64, 0, 1), (Q4_0, 64, 5, 1)],
    ),
    Family("op/sink_attention/long", long_sinks, {"limit": LIMITS}, picks=[(1,)]),
]
