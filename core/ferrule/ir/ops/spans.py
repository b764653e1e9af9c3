"""Attention with no cache, among the tokens of one batch, and its gradient.

Token t sees the tokens from `firsts[t]` up to `ends[t]`, of those that there are. That covers
sequences that lie end to end, windows, and attention that looks both ways. `rows` is 0, 1, 2 and so
on, which no primitive can count along a run-time length.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

import numpy as np

from ferrule.ir.dtypes import F32, I32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import (
    equal,
    exp,
    length_of,
    less,
    maximum,
    reduce_sum,
    where,
    zeros_like,
)
from ferrule.ir.ops.loops import loop
from ferrule.ir.ops.movement import gather
from ferrule.ir.ops.paged import MAX_HEAD_DIM
from ferrule.ir.tensor import Tensor, TensorType, constant
from ferrule.ir.ways import Way


@op()
def span_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor,
    firsts: Tensor,
    ends: Tensor,
    *sinks: Tensor,
    scale: float,
) -> TensorType:
    """q, k and v are [tokens, heads, head_dim], and finite. Consecutive query heads share a KV
    head, a token that sees none gives zeros, and `sinks` are those of `sink_attention`."""
    require_floats(q, k, v, *sinks)
    require(len(q.shape) == len(k.shape) == len(v.shape) == 3, "needs [tokens, heads, head_dim]")
    require(k.shape[:2] == v.shape[:2] and k.shape[0] == q.shape[0], "q, k and v differ in shape")
    require(k.width == q.width, "queries and keys differ in width")
    require(max(k.width, v.width) <= MAX_HEAD_DIM, f"a head may be at most {MAX_HEAD_DIM} wide")
    require(q.type.bounds[1] % k.type.bounds[1] == 0, "the KV heads do not divide the heads")
    per_token = TensorType(I32, q.shape[:1])
    require(rows.type == firsts.type == ends.type == per_token, "needs i32 for each token")
    require([x.shape for x in sinks] in ([], [q.shape[1:2]]), "needs one sink for each head")
    require(isinstance(scale, Real), "the scale must be a number")
    return TensorType(F32, (*q.shape[:2], v.width))


@op()
def span_attention_gradient(dy: Tensor, *inputs: Tensor, scale: float) -> tuple[TensorType, ...]:
    """The gradients of q, k and v. The inputs are those of `span_attention`."""
    require(span_attention.rule(*inputs, scale=scale) == dy.type, "dy must be as the result is")
    return tuple(x.type for x in inputs[:3])


@span_attention.gradient
def _(dy: Tensor, y: Tensor, *inputs: Tensor, scale: float) -> tuple[Tensor | None, ...]:
    found = span_attention_gradient.apply((dy, *inputs), {"scale": scale})
    return *found, *[None] * len(inputs[3:])


def probabilities(q: Array, k: Array, *rest: Array, scale: float) -> Array:
    """[KV heads, group, queries, keys]. The inputs are those of `span_attention`."""
    _, rows, firsts, ends, *sinks = rest
    seen = (firsts[:, None] <= rows) & (rows < ends[:, None])
    scores = np.where(seen, by_head(q, k) @ by_head(k, k).swapaxes(2, 3) * scale, -np.inf)
    sunk = sinks[0].reshape(k.shape[1], -1, 1, 1) if sinks else -np.inf
    total = np.logaddexp(np.logaddexp.reduce(scores, -1, keepdims=True, initial=-np.inf), sunk)
    return np.where(seen, np.exp(scores - total), 0)


def by_head(x: Array, k: Array) -> Array:
    """From [tokens, heads, width] to [KV heads, group, tokens, width]."""
    grouped = x.reshape(len(x), k.shape[1], x.shape[1] // k.shape[1], x.shape[2])
    return grouped.transpose(1, 2, 0, 3).astype(np.float64)


def by_token(x: Array) -> Array:
    kv_heads, group, tokens, width = x.shape
    return x.transpose(2, 0, 1, 3).reshape(tokens, kv_heads * group, width)


@span_attention.reference
def _(q: Array, k: Array, v: Array, *rest: Array, scale: float) -> Array:
    return by_token(probabilities(q, k, v, *rest, scale=scale) @ by_head(v, k))


@span_attention_gradient.reference
def _(dy: Array, q: Array, k: Array, v: Array, *rest: Array, scale: float) -> tuple[Array, ...]:
    weights = probabilities(q, k, v, *rest, scale=scale)
    dy, q, v, k = (by_head(x, k) for x in (dy, q, v, k))
    dweights = dy @ v.swapaxes(2, 3)
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True)) * scale
    dk, dv = (
        (a.swapaxes(2, 3) @ b).sum(1, keepdims=True) for a, b in [(dscores, q), (weights, dy)]
    )
    return by_token(dscores @ k), by_token(dk), by_token(dv)


def _grouped(inputs: Sequence[Tensor]) -> list[Tensor]:
    """q, k, v, rows, firsts and ends, each as [tokens, KV heads or 1, group or 1, width or 1]."""
    tokens, kv_heads = inputs[0].shape[0], inputs[1].type.bounds[1]
    heads = [x.reshape(tokens, kv_heads, x.type.bounds[1] // kv_heads, x.width) for x in inputs[:3]]
    return [*heads, *(x.reshape(tokens, 1, 1, 1) for x in inputs[3:6])]


def _scores(key: Tensor, q: Tensor, k: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
    seen = less(key, ends) * (1 - less(key, firsts))
    return where(seen, reduce_sum(q * gather(k, key)), constant(-np.inf))


def _softmax(inputs: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """A key at a time: each query's largest score, the sum of its weights, and its result."""
    q, k, v, rows, firsts, ends = _grouped(inputs)

    def step(
        key: Tensor, peak: Tensor, total: Tensor, mixed: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        v, *scored = rest
        new_peak = maximum(peak, scores := _scores(key, *scored))
        weights, decay = exp(scores - new_peak), exp(peak - new_peak)
        return [new_peak, total * decay + weights, mixed * decay + weights * gather(v, key)]

    zeros, sinks = zeros_like(reduce_sum(q)), [x.reshape(*q.shape[1:3], 1) for x in inputs[6:]]
    lowest = constant(float(np.finfo(np.float32).min))  # From -inf, a step would make a NaN.
    peak = zeros + (maximum(sinks[0], lowest) if sinks else lowest)
    carried = peak, zeros + len(sinks), zeros + constant(np.zeros(v.width))
    operands = *carried, v, q * scale, k, firsts, ends
    peak, total, mixed = loop(step, length_of(rows), *operands, limit=q.type.bounds[0])
    total = maximum(total, constant(1.0))  # It is less only if no key was seen.
    return peak, total, mixed / total


@span_attention.decomposition
def _(q: Tensor, *rest: Tensor, scale: float) -> Tensor:
    mixed = _softmax((q, *rest), scale)[2]
    return mixed.reshape(*q.shape[:2], mixed.width)


@span_attention_gradient.decomposition
def _(dy: Tensor, *inputs: Tensor, scale: float) -> tuple[Tensor, ...]:
    q, k, v, rows, firsts, ends = _grouped(inputs)
    peak, total, mixed = _softmax(inputs, scale)
    dy = dy.reshape(*mixed.shape)

    def step(key: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, *rest: Tensor) -> list[Tensor]:
        dy, peak, total, mean, rows, v, q, k, *span = rest
        weights = exp(_scores(key, q, k, *span) - peak) / total
        dscores, own = weights * (reduce_sum(dy * gather(v, key)) - mean), equal(rows, key)
        dkey, dvalue = (
            reduce_sum(reduce_sum(x, axis=0), axis=2) for x in (dscores * q, weights * dy)
        )
        return [dq + dscores * gather(k, key), where(own, dkey, dk), where(own, dvalue, dv)]

    given = dy, peak, total, reduce_sum(dy * mixed), rows, v, q * scale, k, firsts, ends
    count, limit = length_of(rows), q.type.bounds[0]
    dq, dk, dv = loop(step, count, zeros_like(q), k, v, *given, limit=limit)
    return tuple(y.reshape(*x.shape) for x, y in zip(inputs, (dq * scale, dk, dv), strict=False))


@span_attention.sharding
def _(*inputs: Tensor, scale: float) -> list[Way]:
    return [Way((1, 1, 1, None, None, None, *[0] * len(inputs[6:])), 1)]


@span_attention_gradient.sharding
def _(dy: Tensor, *inputs: Tensor, scale: float) -> list[Way]:
    return [Way((1, *way.inputs), 1) for way in span_attention.ways(*inputs, scale=scale)]
