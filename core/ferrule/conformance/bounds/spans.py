"""Bounds for attention among the tokens of a batch, and for its gradient."""

from __future__ import annotations

import numpy as np

from ferrule.conformance.bounds.floats import TINY, ULP, Use, dot, summing
from ferrule.ir import Array
from ferrule.ir.ops.spans import by_head, by_token, probabilities


def _weights(q: Array, k: Array, *rest: Array, scale: float) -> tuple[Array, Array]:
    """The probabilities, and their errors. A score's error is the relative error of its weight, to
    which `exp` adds, and then the error of the weights' sum."""
    weights = probabilities(q, k, *rest, scale=scale)
    sizes = dot(np.abs(by_head(q, k)), np.abs(by_head(k, k))) * abs(scale)
    drift = np.expm1((summing(k.shape[-1]) + 2 * ULP) * sizes) + _of_exp(weights)
    sunk = np.maximum(1 - weights.sum(-1, keepdims=True), 0)
    sinks = np.abs(rest[4]).reshape(k.shape[1], -1, 1, 1) if rest[4:] else 0
    of_total = (weights * drift).sum(-1, keepdims=True) + summing(len(k))
    of_total += sunk * (_of_exp(sunk) + 2 * ULP * sinks)
    return weights, weights * (drift + of_total) + TINY * (weights > 0)


def _of_exp(weights: Array) -> Array:
    return np.asarray((6 - 3 * np.log(np.maximum(weights, TINY))) * ULP)


def attention(use: Use) -> Array:
    _, k, v, *_ = use.arguments
    weights, errors = _weights(*use.arguments, **use.node.attrs)
    return by_token((errors + summing(len(k)) * weights) @ np.abs(by_head(v, k)))


def gradient(use: Use) -> Array:
    dy, q, k, v = (by_head(x, use.arguments[2]) for x in use.arguments[:4])
    weights, errors = _weights(*use.arguments[1:], **use.node.attrs)
    tokens, dweights, sizes = q.shape[2], dot(dy, v), dot(np.abs(dy), np.abs(v))
    if use.index < 2:
        # The mean may be a sum over the keys, or the product of dy with the result.
        of_mean = errors + weights * (summing(tokens) + summing(v.shape[-1]))
        of_gap = (of_mean * sizes).sum(-1, keepdims=True) + summing(v.shape[-1]) * sizes
        gap = np.abs(dweights - (weights * dweights).sum(-1, keepdims=True))
        scale = abs(use.node.attrs["scale"])
        errors = (errors * gap + weights * (of_gap + 4 * ULP * gap)) * scale + TINY * (weights > 0)
        weights = weights * gap * scale
    if use.index == 0:
        return by_token((errors + summing(tokens) * weights) @ np.abs(k) + tokens * TINY)
    terms = tokens * q.shape[1]
    each = (errors + summing(terms) * weights).swapaxes(2, 3) @ np.abs(q if use.index == 1 else dy)
    return by_token(each.sum(1, keepdims=True) + terms * TINY)
