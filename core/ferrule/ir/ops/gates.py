"""The gated linear unit, with each of its activations."""

from __future__ import annotations

import math

import numpy as np

from ferrule.ir.dtypes import Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import exp, less, maximum, sigmoid, where
from ferrule.ir.tensor import Tensor, TensorType, constant
from ferrule.ir.ways import elementwise

ACTIVATIONS = ("silu", "gelu", "sigmoid", "normal", "clamped")

_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715
_CLAMPED_SLOPE = 1.702
_CLAMP = 7.0
_TAIL_SCALE = 0.2316419
_TAIL_TERMS = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
"""Abramowitz and Stegun's 26.2.17, highest power first. It is within 7.5e-8 of the normal tail."""


@op(rowwise=slice(2))
def glu(gate: Tensor, up: Tensor, *, activation: str = "silu") -> TensorType:
    """f(gate) * up. With s the sigmoid, f(g) is by `activation`:

    silu     g * s(g)
    gelu     g * s(sqrt(8 / pi) * (g + 0.044715 * g^3)), which is GELU's tanh form
    sigmoid  s(g)
    normal   the normal distribution function, so that glu(x, x) is the exact GELU
    clamped  g * s(1.702 * g) of min(g, 7), and `up` becomes clip(up, -7, 7) + 1
    """
    require_floats(gate, up)
    require(gate.shape == up.shape, "the shapes differ")
    require(activation in ACTIVATIONS, f"the activation must be one of {', '.join(ACTIVATIONS)}")
    return gate.type


@glu.reference
def _(gate: Array, up: Array, *, activation: str = "silu") -> Array:
    g = gate.astype(np.float64)
    if activation == "normal":
        return np.asarray(np.vectorize(math.erfc, otypes=[float])(-g / math.sqrt(2)) / 2 * up)
    if activation == "clamped":
        g, up = np.minimum(g, _CLAMP), np.clip(up, -_CLAMP, _CLAMP).astype(np.float64) + 1
    slope = _CLAMPED_SLOPE if activation == "clamped" else 1
    exponent = g * _GELU_SLOPE * (1 + _GELU_CUBIC * g * g) if activation == "gelu" else g * slope
    factor = 1 if activation == "sigmoid" else g
    return np.asarray(factor / (1 + np.exp(-exponent)) * up)


@glu.decomposition
def _(gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
    match activation:
        case "gelu":
            slope = gate * gate * (-_GELU_CUBIC * _GELU_SLOPE) - _GELU_SLOPE
            return gate / (1 + exp(gate * slope)) * up
        case "sigmoid":
            return up / (1 + exp(-gate))
        case "normal":
            return _normal(gate) * up
        case "clamped":
            gate, up = _at_most(gate), maximum(_at_most(up), constant(-_CLAMP))
            return gate / (1 + exp(gate * -_CLAMPED_SLOPE)) * (up + 1)
    return gate / (1 + exp(-gate)) * up


@glu.gradient
def _(dy: Tensor, y: Tensor, gate: Tensor, up: Tensor, *, activation: str) -> tuple[Tensor, Tensor]:
    if activation != "clamped":
        value, slope = _with_slope(gate, activation)
        return dy * up * slope, dy * value
    limit, zero = constant(_CLAMP), constant(0.0)
    value, slope = _with_slope(_at_most(gate) * _CLAMPED_SLOPE, "silu")
    return (
        where(less(limit, gate), zero, dy * slope * (maximum(_at_most(up), -limit) + 1)),
        where(less(limit, maximum(up, -up)), zero, dy * value / _CLAMPED_SLOPE),
    )


glu.sharding(elementwise)


def _with_slope(g: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """f(g), and its derivative."""
    if activation == "normal":
        return _normal(g), exp(g * g * -0.5) * (2 * math.pi) ** -0.5
    if activation == "gelu":
        cubic = g * g * (_GELU_CUBIC * _GELU_SLOPE)
        s = sigmoid(g * (cubic + _GELU_SLOPE))
        return g * s, s + g * s * (1 - s) * (3 * cubic + _GELU_SLOPE)
    s = sigmoid(g)
    if activation == "sigmoid":
        return s, s * (1 - s)
    value = g * s
    return value, s + value * (1 - s)


def _at_most(x: Tensor) -> Tensor:
    return where(less(constant(_CLAMP), x), constant(_CLAMP), x)


def _normal(x: Tensor) -> Tensor:
    t = 1 / (1 + maximum(x, -x) * _TAIL_SCALE)
    series = t * _TAIL_TERMS[0]
    for term in _TAIL_TERMS[1:]:
        series = (series + term) * t
    tail = series * exp(x * x * -0.5) * (2 * math.pi) ** -0.5
    return where(less(x, constant(0.0)), tail, 1 - tail)
