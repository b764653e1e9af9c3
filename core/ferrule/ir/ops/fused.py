"""The composites that the fusion pass makes. Each means exactly what it decomposes into."""

from __future__ import annotations

from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.experts import expert_matmul
from ferrule.ir.ops.gates import glu
from ferrule.ir.ops.layers import rms_norm, rope
from ferrule.ir.ops.paged import cache_write
from ferrule.ir.ops.products import matmul
from ferrule.ir.tensor import Tensor, TensorType


def _product(x: Tensor, w: Tensor) -> TensorType:
    require(len(w.shape) == 2, "the weights must be matrices")
    return matmul(x, w).type


@op(matrices=slice(2, None), rowwise=slice(1))
def norm_matmul(x: Tensor, gain: Tensor, *weights: Tensor, eps: float) -> tuple[TensorType, ...]:
    """A norm and all the projections that read it, such as Q, K and V."""
    normed = rms_norm(x, gain, eps=eps)
    return tuple(_product(normed, w) for w in weights)


@norm_matmul.decomposition
def _(x: Tensor, gain: Tensor, *weights: Tensor, eps: float) -> tuple[Tensor, ...]:
    normed = rms_norm(x, gain, eps=eps)
    return tuple(matmul(normed, w) for w in weights)


@op(matrices=slice(2, None), rowwise=slice(1))
def norm_glu(
    x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, *, eps: float, activation: str = "silu"
) -> TensorType:
    """The first half of a gated feed-forward layer."""
    require(gate.shape == up.shape, "the gate and up weights differ in shape")
    return _norm_glu(x, gain, gate, up, eps=eps, activation=activation).type


@norm_glu.decomposition
def _norm_glu(*inputs: Tensor, eps: float, activation: str) -> Tensor:
    gate, up = norm_matmul.apply(inputs, {"eps": eps})
    return glu(gate, up, activation=activation)


@op(matrices=slice(2, None), rowwise=slice(2))
def expert_glu(
    x: Tensor, ids: Tensor, gate: Tensor, up: Tensor, *, activation: str = "silu"
) -> TensorType:
    """The first half of each chosen expert."""
    return _expert_glu(x, ids, gate, up, activation=activation).type


@expert_glu.decomposition
def _expert_glu(x: Tensor, ids: Tensor, gate: Tensor, up: Tensor, *, activation: str) -> Tensor:
    return glu(expert_matmul(x, ids, gate), expert_matmul(x, ids, up), activation=activation)


@op(matrices=slice(2, None), rowwise=slice(2))
def matmul_add(x: Tensor, residual: Tensor, w: Tensor) -> TensorType:
    """A projection and the residual that it is added to."""
    require_floats(residual)
    require(_product(x, w) == residual.type, "the residual differs from the product in shape")
    return residual.type


@matmul_add.decomposition
def _(x: Tensor, residual: Tensor, w: Tensor) -> Tensor:
    return residual + matmul(x, w)


@op(updates=True)
def rope_write(
    pool: Tensor, x: Tensor, slots: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool, offset: int
) -> TensorType:
    """Rotates keys on their way into the cache."""
    return cache_write(pool, rope(x, cos, sin, adjacent=adjacent, offset=offset), slots).type


@rope_write.decomposition
def _(
    pool: Tensor, x: Tensor, slots: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool, offset: int
) -> Tensor:
    return cache_write(pool, rope(x, cos, sin, adjacent=adjacent, offset=offset), slots)
