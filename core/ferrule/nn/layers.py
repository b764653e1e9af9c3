"""Layers that many architectures share."""

from __future__ import annotations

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


def layer_norm(x: Tensor, w: Weights, eps: float) -> Tensor:
    centred = x - ir.reduce_sum(x) / x.width
    return rms_norm(centred, w, eps) + w.tensor("bias", x.width)


def gated(x: Tensor, gate: Weights, up: Weights, activation: str = "silu") -> Tensor:
    """The first half of a gated feed-forward layer. `ir.glu` lists the activations."""
    gates = linear(x, gate)
    return ir.glu(gates, linear(x, up.like(gate), gates.width), activation=activation)


def feed_forward(x: Tensor, w: Weights, activation: str = "silu") -> Tensor:
    """That of a block with `ffn_gate`, `ffn_up` and `ffn_down`."""
    return linear(gated(x, w.ffn_gate, w.ffn_up, activation), w.ffn_down, x.width)


def softcap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap)."""
    return cap - 2 * cap / (1 + ir.exp(x * (2 / cap)))
