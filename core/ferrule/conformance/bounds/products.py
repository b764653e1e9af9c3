"""Bounds for products with a matrix or a stack of them, and for the fusions around those."""

from __future__ import annotations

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
    norming,
    peaks,
    scattered,
    summing,
)
from ferrule.conformance.bounds.gates import Estimate, gate_of_estimates
from ferrule.ir import F16, Array, DType


def product(x: Array, w: Array, dtype: DType, inherited: float = 0) -> Array:
    """`inherited` is the relative error that `x` comes with."""
    x, w = np.abs(x), np.abs(w)
    rounding = 2 * HALF * x + HALF_TINY * (x > 0)  # Once for x, and once for the decoded weight.
    if dtype.quantized:
        # A kernel may multiply by the codes and take the zero or minimum off afterwards, so an
        # error counts against the weights' range and not against the one weight.
        w = peaks(w)
        rounding += np.minimum(peaks(x) * INT8 / 2, x)
    allowed = (summing(x.shape[-1]) + inherited) * dot(x, w)
    return allowed + scattered(rounding, w) if dtype is F16 or dtype.quantized else allowed


def normed_product(use: Use, index: int) -> Estimate:
    x, gain, *weights = use.arguments
    normed = meaning("rms_norm", x, gain, eps=use.node.attrs["eps"])
    w, dtype = weights[index], use.node.inputs[2 + index].dtype
    return dot(normed, w), product(normed, w, dtype, norming(len(gain)))


def norm_glu(use: Use) -> Array:
    gates, ups = normed_product(use, 0), normed_product(use, 1)
    return gate_of_estimates(gates, ups, use.node.attrs["activation"])


def matmul_add(use: Use) -> Array:
    x, residual, w = use.arguments
    # The residual may be where the sum starts.
    return product(x, w, use.node.inputs[2].dtype) + summing(x.shape[-1]) * np.abs(residual)


def expert_product(use: Use, index: int) -> Estimate:
    x, ids, w = *use.arguments[:2], use.arguments[2 + index]
    each = x[:, None].repeat(ids.shape[1], 1)
    allowed = _by_expert(each, ids, w, use.node.inputs[2 + index].dtype)
    return meaning("expert_matmul", x, ids, w), allowed


def expert_glu(use: Use) -> Array:
    gates, ups = expert_product(use, 0), expert_product(use, 1)
    return gate_of_estimates(gates, ups, use.node.attrs["activation"])


def expert_sum(use: Use) -> Array:
    """A slot's weight may multiply its row or its product, and all the terms may be one sum."""
    x, ids, weights, w = use.arguments
    longer = summing(x.shape[1] * x.shape[2]) - summing(x.shape[2]) + ULP
    weighted = x * weights[..., None]
    return np.asarray(_by_expert(weighted, ids, w, use.node.inputs[3].dtype, longer).sum(1))


def _by_expert(x: Array, ids: Array, w: Array, dtype: DType, inherited: float = 0) -> Array:
    allowed = np.empty((*ids.shape, w.shape[1]))
    for expert in np.unique(ids):
        allowed[ids == expert] = product(x[ids == expert], w[expert], dtype, inherited)
    return allowed


def hadamard(use: Use) -> Array:
    (x,), size = use.arguments, use.node.attrs["size"]
    terms = np.abs(x).reshape(-1, size).sum(-1).repeat(size).reshape(x.shape) * size**-0.5
    return np.asarray((summing(size) + 2 * ULP) * terms)


def transposed(use: Use) -> Array:
    x, *routed, w = use.arguments
    dtype = use.node.inputs[-1].dtype
    if not routed:
        return _transposed(x, w, dtype)
    ids, allowed = routed[0], np.empty(use.result.shape)
    x = np.broadcast_to(x, (*ids.shape, x.shape[-1]))
    for expert in np.unique(ids):
        allowed[ids == expert] = _transposed(x[ids == expert], w[expert], dtype)
    return allowed


def _transposed(x: Array, w: Array, dtype: DType) -> Array:
    x, columns = np.abs(x), np.abs(w).T
    allowed = summing(len(w)) * dot(x, columns)
    if dtype is not F16 and not dtype.quantized:
        return allowed
    # What underflows an f16 is small beside the rest of its row or matrix, whatever their size.
    of_x = HALF * x + HALF_TINY * x.max(-1, keepdims=True) * (x > 0)
    of_w = HALF * columns
    if dtype.quantized:
        of_x += np.minimum(_padded_peaks(x) * INT8 / 2, x)
        of_w += _padded_peaks(columns) * (INT8 / 2 + HALF) + 127 * HALF_TINY * columns.max()
    return np.asarray(allowed + scattered(of_x, columns + of_w) + scattered(x, of_w))


def _padded_peaks(x: Array) -> Array:
    width = x.shape[-1]
    return peaks(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -width % BLOCK)]))[..., :width]


def outer_sum(use: Use) -> Array:
    a, b = map(np.abs, use.arguments)
    return summing(a.size // a.shape[-1]) * meaning("outer_sum", a, b)
