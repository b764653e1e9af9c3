"""Composites over a paged KV cache.

A pool is [pages, kv_heads, page_size, head_dim]. Row s of the page table lists the pages of
sequence s in order, so its position p is at offset p % page_size of page table[s, p // page_size].
"""

from __future__ import annotations

from numbers import Integral, Real

import numpy as np

from ferrule.ir.dtypes import F32, I32, WRITABLE, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import (
    cast,
    exp,
    less,
    maximum,
    reduce_max,
    reduce_sum,
    where,
)
from ferrule.ir.ops.loops import loop
from ferrule.ir.ops.movement import gather, scatter, transpose
from ferrule.ir.ops.products import matmul
from ferrule.ir.tensor import Tensor, TensorType, constant
from ferrule.ir.ways import Way

MAX_HEAD_DIM = 512


def _require_pool(pool: Tensor) -> None:
    require(
        pool.dtype in WRITABLE and len(pool.shape) == 4,
        "a pool must be [pages, kv_heads, page_size, head_dim] in f32, f16, q8_0 or q4_0",
    )
    require(pool.width <= MAX_HEAD_DIM, f"a head may be at most {MAX_HEAD_DIM} wide")


def _require_per_token(x: Tensor, *indices: Tensor) -> None:
    require_floats(x)
    require(len(x.shape) == 3, "the values must be [tokens, heads, head_dim]")
    wanted = TensorType(I32, x.shape[:1])
    require(all(tensor.type == wanted for tensor in indices), "needs one i32 for each token")


@op(updates=True)
def cache_write(pool: Tensor, x: Tensor, slots: Tensor) -> TensorType:
    """Stores each token's heads at its slot, which is page * page_size + offset."""
    _require_pool(pool)
    _require_per_token(x, slots)
    require(x.shape[1:] == (pool.shape[1], pool.width), "the heads do not match the pool")
    return pool.type


@cache_write.reference
def _(pool: Array, x: Array, slots: Array) -> Array:
    pages, offsets = np.divmod(slots, pool.shape[2])
    updated = pool.copy()
    updated[pages, :, offsets] = x
    return updated


@cache_write.decomposition
def _(pool: Tensor, x: Tensor, slots: Tensor) -> Tensor:
    _, heads, page_size, _ = pool.type.bounds
    slots = slots.reshape(slots.shape[0], 1)
    first_head = slots + slots / page_size * ((heads - 1) * page_size)
    return scatter(pool, first_head + constant(np.arange(heads) * page_size), x)


cache_write.sharding(lambda *inputs: [Way((1, 1, None), 1)])


@op(rowwise=slice(4))
def attention(
    q: Tensor,
    sequences: Tensor,
    positions: Tensor,
    ends: Tensor,
    page_table: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scale: float,
    window: int = 0,
) -> TensorType:
    """Softmax attention of q[tokens, heads, head_dim] over a ragged batch of cached sequences.

    Token t sees the keys of sequence `sequences[t]` at the positions below `ends[t]`: that is
    `positions[t] + 1` for causal attention, or the end of its span if the span looks both ways.
    With a `window`, it sees none at or before `positions[t] - window`. A token that sees no key
    gives zeros. Consecutive query heads share a KV head.
    """
    _require_per_token(q, sequences, positions, ends)
    _require_pool(keys)
    _require_pool(values)
    tokens, heads, _ = q.shape
    require(page_table.dtype is I32 and len(page_table.shape) == 2, "bad page table")
    require(keys.shape[:3] == values.shape[:3], "the key and value pools differ")
    require(keys.width == q.width, "queries and keys differ in width")
    require(q.type.bounds[1] % keys.type.bounds[1] == 0, "the KV heads do not divide the heads")
    require(isinstance(scale, Real), "the scale must be a number")
    require(isinstance(window, Integral) and window >= 0, "the window must be 0 or more")
    return TensorType(F32, (tokens, heads, values.width))


@op(rowwise=slice(4))
def sink_attention(
    q: Tensor,
    sequences: Tensor,
    positions: Tensor,
    ends: Tensor,
    page_table: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor,
    *,
    scale: float,
    window: int = 0,
) -> TensorType:
    """`attention`, where head h also sees a key whose scaled score is sinks[h] and whose value is
    zeros."""
    batch = q, sequences, positions, ends, page_table
    result = attention.rule(*batch, keys, values, scale=scale, window=window)
    require(sinks.type == TensorType(F32, q.shape[1:2]), "needs one f32 sink for each head")
    assert isinstance(result, TensorType)
    return result


@attention.reference
@sink_attention.reference
def _(
    q: Array,
    sequences: Array,
    positions: Array,
    ends: Array,
    page_table: Array,
    keys: Array,
    values: Array,
    sinks: Array | None = None,
    *,
    scale: float,
    window: int,
) -> Array:
    _, kv_heads, page_size, head_dim = keys.shape
    result = np.zeros((*q.shape[:2], values.shape[-1]))
    for t, (sequence, position, end) in enumerate(zip(sequences, positions, ends, strict=True)):
        seen = np.arange(max(0, position - window + 1) if window else 0, end)
        if not seen.size:
            continue
        at = page_table[sequence, seen // page_size], slice(None), seen % page_size
        grouped = q[t].reshape(kv_heads, -1, head_dim).astype(np.float64)
        scores = np.einsum("hgd,khd->hgk", grouped, keys[at]) * scale
        sunk = -np.inf if sinks is None else sinks.reshape(kv_heads, -1, 1)
        peak = np.maximum(scores.max(-1, keepdims=True), sunk)
        weights = np.exp(scores - peak)
        weights /= weights.sum(-1, keepdims=True) + np.exp(sunk - peak)
        result[t] = np.einsum("hgk,khd->hgd", weights, values[at]).reshape(result.shape[1:])
    return result


@attention.decomposition
@sink_attention.decomposition
def _(
    q: Tensor,
    sequences: Tensor,
    positions: Tensor,
    ends: Tensor,
    page_table: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None = None,
    *,
    scale: float,
    window: int,
) -> Tensor:
    """A running softmax, one page a step, so that memory does not grow with the context."""
    tokens, heads = q.shape[0], q.type.bounds[1]
    _, kv_heads, page_size, head_dim = keys.type.bounds
    group = heads // kv_heads

    def step(index: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        peak, total, mixed, q, pages, hidden, ends, keys, values = operands
        at = index * page_size + constant(np.arange(page_size))
        seen = less(hidden, at) * less(at, ends)
        # What a token does not see may be anything: a page that is gone, or a stale NaN.
        page = gather(pages, index, axis=1) * reduce_max(seen).reshape(tokens)
        columns = where(seen, transpose(gather(values, page), axes=(0, 1, 3, 2)), constant(0.0))
        scores = where(seen, matmul(q, gather(keys, page)), constant(-np.inf))
        new_peak = maximum(peak, reduce_max(scores))
        weights, decay = exp(scores - new_peak), exp(peak - new_peak)
        added = matmul(weights, columns)
        return new_peak, total * decay + reduce_sum(weights), mixed * decay + added

    positions = positions.reshape(tokens, 1, 1, 1)
    zeros = cast(positions * 0, dtype=F32) + constant(np.zeros((kv_heads, group, 1)))
    lowest = constant(float(np.finfo(np.float32).min))  # From -inf, a step would make a NaN.
    _, total, mixed = loop(
        step,
        (maximum(reduce_max(ends), constant(0)) + (page_size - 1)) / page_size,
        zeros + (maximum(sinks.reshape(kv_heads, group, 1), lowest) if sinks else lowest),
        zeros + 1 if sinks else zeros,
        zeros + constant(np.zeros(values.width)),
        q.reshape(tokens, kv_heads, group, head_dim) * scale,
        gather(page_table, sequences),
        positions - window if window else constant(-1),
        ends.reshape(tokens, 1, 1, 1),
        keys,
        values,
        limit=page_table.width,
    )
    # The total is at least 1 if any key was seen, and 0 if none was.
    return (mixed / maximum(total, constant(1.0))).reshape(tokens, heads, values.width)


@attention.sharding
@sink_attention.sharding
def _(q: Tensor, *rest: Tensor, scale: float, window: int) -> list[Way]:
    """Cut at the same fractions, query heads stay with their KV head. All may share a lone one."""
    *batch, keys, _ = rest[:6]
    pools = None if keys.shape[1] == 1 else 1
    return [Way((1, *[None] * len(batch), pools, pools, *[0] * len(rest[6:])), 1)]
