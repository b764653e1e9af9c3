"""Bounds for rotating keys, storing them in a pool, and attending over pools."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.conformance.bounds.floats import (
    BLOCK,
    HALF,
    HALF_TINY,
    INT8,
    ULP,
    Use,
    dot,
    meaning,
    peaks,
    scattered,
    summing,
)
from ferrule.ir import F16, F32, Q4_0, Q8_0, Array, DType


def rotation(*arguments: Array, **attrs: Any) -> Array:
    x, cos, sin = arguments
    terms = meaning("rope", x, cos, 0 * sin, **attrs), meaning("rope", x, 0 * cos, sin, **attrs)
    return np.asarray(2 * ULP * (np.abs(terms[0]) + np.abs(terms[1])))


def _storing(x: Array, dtype: DType) -> Array:
    if dtype is Q4_0:  # The reference's scale is itself half a step from the exact one.
        return np.asarray(peaks(x) * (_in_doubt(x) / 8 + 2 * HALF) + 8 * HALF_TINY)
    if dtype is Q8_0:  # A step of the code, and a step of the scale.
        return peaks(x) * (INT8 + 2 * HALF) + 127 * HALF_TINY
    return np.abs(x) * HALF + HALF_TINY if dtype is F16 else np.zeros(x.shape)


def _in_doubt(x: Array) -> Array:
    """Whether a value has two q4_0 codes to choose from. A step is an eighth of the block's peak,
    too coarse to allow everywhere."""
    slack = 8 * 2 * HALF  # In steps: what rounding the scale does to the largest code.
    steps = 8 * x / np.where(peaks(x), peaks(x), 1)
    blocks = steps.reshape(*x.shape[:-1], x.shape[-1] // BLOCK, BLOCK)
    # The codes are -8 to 7. If both signs reach the peak, either may be the one that is cut short.
    rivals = (np.abs(blocks.max(-1) + blocks.min(-1)) <= slack).repeat(BLOCK, -1)
    return np.asarray((np.abs(steps % 1 - 0.5) <= slack) | (rivals & (np.abs(steps) > 7.5)))


def update(use: Use) -> Array:
    """The op itself puts each row's allowance in its place, and leaves the other rows none."""
    name, dtype = use.node.op.name, use.node.inputs[0].dtype
    untouched = np.zeros(use.result.shape)
    if name == "scatter":
        _, indices, rows = use.arguments
        return meaning(name, untouched, indices, _storing(rows, dtype))
    _, x, slots, *angles = use.arguments
    allowed = _storing(x, dtype)
    if angles:
        cos, sin = angles
        turned = meaning("rope", x, cos, sin, **use.node.attrs)
        allowed = _storing(turned, dtype) + rotation(x, cos, sin, **use.node.attrs)
    return meaning("cache_write", untouched, allowed, slots)


def attention(use: Use) -> Array:
    q, sequences, positions, ends, table, keys, values, *sinks = use.arguments
    scale, window = use.node.attrs["scale"], use.node.attrs["window"]
    _, kv_heads, page_size, width = keys.shape
    # Twice: a quantized pool is rounded again as it is decoded.
    half = 0 if all(pool.dtype is F32 for pool in use.node.inputs[5:]) else 2 * HALF
    sunk = np.maximum(sinks[0].reshape(kv_heads, -1, 1, 1) if sinks else -np.inf, -1e300)
    allowed = np.zeros(use.result.shape)
    for sequence in np.unique(sequences[ends > 0]):
        rows = np.flatnonzero(sequences == sequence)
        at = np.arange(ends[rows].max())
        seen = (at < ends[rows, None]) & ((at > positions[rows, None] - window) | (not window))
        places = table[sequence, at // page_size], slice(None), at % page_size
        k, v = (np.nan_to_num(pool[places]).swapaxes(0, 1)[:, None] for pool in (keys, values))
        grouped = q[rows].swapaxes(0, 1).reshape(kv_heads, -1, len(rows), width) * scale
        scores = np.where(seen, dot(grouped, k), -1e300)
        peak = np.maximum(scores.max(-1, keepdims=True), sunk)
        scores, sink = scores - peak, np.exp(sunk - peak)
        weights = np.exp(scores) * seen
        total = weights.sum(-1, keepdims=True) + sink
        weights /= total
        # A score's error is the relative error of its weight, to which exp and the sum add.
        drift = summing(width) * dot(np.abs(grouped), np.abs(k))
        drift += half * scattered(np.abs(grouped), np.abs(k))
        errors = weights * (np.expm1(drift) + (6 - 2 * scores) * ULP + summing(len(at)))
        sink_error = sink / total * ((6 - 2 * (sunk - peak)) * ULP + summing(len(at)))
        # It moves the result by its share of the distance to that key's value.
        moved = errors @ np.abs(v)
        moved += (errors.sum(-1, keepdims=True) + sink_error) * np.abs(weights @ v)
        moved += half * (weights @ np.abs(v))
        allowed[rows] = moved.reshape(q.shape[1], len(rows), -1).swapaxes(0, 1)
    return allowed
