"""Bounds for the ops that take an `exp` of each value: the gated linear unit and the router."""

from __future__ import annotations

import numpy as np

from ferrule.conformance.bounds.floats import TINY, ULP, Use, meaning, summing
from ferrule.ir import Array
from ferrule.ir.ops.experts import LEAST_TOTAL

Estimate = tuple[Array, Array]
"""Values, and how far off each may be."""

_STEEPEST = {"silu": 1.1, "gelu": 1.13, "sigmoid": 0.25, "normal": 0.4, "clamped": 1.1}
"""The largest slope of each activation."""
_UNDERFLOW = 104
"""exp(-x) is zero in float32 from here on."""


def gate(g: Array, up: Array, activation: str = "silu") -> Array:
    result = np.abs(meaning("glu", g, up, activation=activation))
    match activation:
        case "gelu":  # 1 + tanh cancels, so its error does not shrink with the result.
            return np.asarray(ULP * (10 * result + 8 * np.abs(g * up)))
        case "normal":  # The same for 1 + erf, or for five terms of a series in its place.
            return np.asarray(32 * ULP * np.abs(up))
        case "sigmoid":
            return np.asarray((10 + 2 * np.abs(g)) * ULP * result + 4 * TINY * np.abs(up))
        case "clamped":  # The exponent is 1.702 g, rounded once more.
            g = np.minimum(g, 7)
            return np.asarray((12 + 6 * np.abs(g)) * ULP * result + 32 * TINY * np.abs(g))
    return np.asarray((10 + 2 * np.abs(g)) * ULP * result + 4 * TINY * np.abs(g * up))


def gate_of_estimates(gates: Estimate, ups: Estimate, activation: str = "silu") -> Array:
    (g, gate_error), (up, up_error) = gates, ups
    clamped = activation == "clamped"  # It adds 1 to `up`.
    activated = np.abs(meaning("glu", g, np.array(1.0 - clamped), activation=activation))
    largest_up = np.minimum(np.abs(up + clamped) + up_error, 8 if clamped else np.inf)
    inherited = _STEEPEST[activation] * gate_error * largest_up + activated * up_error
    return np.asarray(inherited + gate(g, up, activation))


def route(use: Use) -> Array:
    """Of the weights. The ids are exact."""
    logits, attrs = use.arguments[0], use.node.attrs
    softmax = attrs["scoring"] == "softmax"
    exponents = logits - logits.max(-1, keepdims=True) if softmax else logits
    # A subtraction, an `exp`, an addition and a division.
    errors = (10 + 3 * np.minimum(np.abs(exponents), _UNDERFLOW)) * ULP
    if softmax:
        errors += _of_total(np.exp(exponents), errors)
    ids = meaning("route", *use.arguments, **attrs)[0].astype(int)
    errors, weights = np.take_along_axis(errors, ids, -1), np.abs(use.result)
    if attrs["normalize"]:
        errors += _of_total(weights, errors) + 5 * ULP
    flushed = 4 * TINY * abs(attrs["scale"]) / (LEAST_TOTAL if attrs["normalize"] else 1)
    return np.asarray((errors + 2 * ULP) * weights + flushed)


def _of_total(terms: Array, errors: Array) -> Array:
    """The relative error of each row's sum, from those of its positive terms."""
    total = np.maximum(terms.sum(-1, keepdims=True), TINY)
    return np.asarray((terms * errors).sum(-1, keepdims=True) / total + summing(terms.shape[-1]))
