"""Layers that many architectures share."""

from __future__ import annotations

import math

from ferrule import ir
from ferrule.ir import Tensor
from ferrule.nn.parameters import Weights


def linear(x: Tensor, w: Weights, width: int | None = None) -> Tensor:
    """`width` is that of the result, where the architecture fixes it."""
    matrix, scale = w.matrix(width, x.width)
    product = ir.matmul(x, matrix)
    if scale is not None:  # Not on `x`: at about 1e-4, it would underflow a kernel's halves.
        product = product * scale
    bias = w.bias(product.width)
    return product if bias is None else product + bias


def heads(x: Tensor, w: Weights, count: int, head_dim: int) -> Tensor:
    return linear(x, w, count * head_dim).reshape(x.shape[0], count, head_dim)


def rms_norm(x: Tensor, w: Weights, eps: float) -> Tensor:
    return ir.rms_norm(x, w.weight(x.width), eps=eps)


def swiglu(x: Tensor, gate: Weights, up: Weights, down: Weights) -> Tensor:
    gates = linear(x, gate)
    return linear(ir.glu(gates, linear(x, up, gates.width)), down, x.width)


def geglu(x: Tensor, gate: Weights, up: Weights, down: Weights) -> Tensor:
    gates = linear(x, gate)
    return linear(gelu_times(gates, linear(x, up, gates.width)), down, x.width)


def gelu_times(gates: Tensor, values: Tensor) -> Tensor:
    """The tanh form of GELU is g * sigmoid(g * slope), or silu(g * slope) / slope."""
    unit = math.sqrt(8 / math.pi)
    slope = gates * gates * (0.044715 * unit) + unit
    return ir.glu(gates * slope, values / slope)


def softcap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap)."""
    return cap - 2 * cap / (1 + ir.exp(x * (2 / cap)))
