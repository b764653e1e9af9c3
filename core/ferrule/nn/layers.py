"""Layers that many architectures share."""

from __future__ import annotations

from ferrule import ir
from ferrule.ir import Tensor
from ferrule.nn.parameters import Weights


def linear(x: Tensor, w: Weights) -> Tensor:
    product, bias = ir.matmul(x, w.weight), w.bias
    return product if bias is None else product + bias


def rms_norm(x: Tensor, w: Weights, eps: float) -> Tensor:
    return ir.rms_norm(x, w.weight, eps=eps)


def swiglu(x: Tensor, gate: Weights, up: Weights, down: Weights) -> Tensor:
    return linear(ir.swiglu(linear(x, gate), linear(x, up)), down)
