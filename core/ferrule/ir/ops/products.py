"""The matrix product, and the two products that its gradient is made of."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ferrule.ir.dtypes import F32, I32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import cast, reduce_sum
from ferrule.ir.ops.movement import transpose
from ferrule.ir.tensor import Dim, Tensor, TensorType
from ferrule.ir.ways import Way


@op(matrices=slice(1, 2), rowwise=slice(1))
def matmul(x: Tensor, w: Tensor) -> TensorType:
    """x[..., m, k] times the transpose of w[n, k], of any weight type, or of w[..., n, k].

    Against a block format, a backend may round each row of `x` to int8 in blocks.
    """
    require_floats(x)
    require(w.dtype is not I32 and len(w.shape) >= 2, "w must be a matrix of weights")
    require(x.shape and x.shape[-1] == w.shape[-1], "the last axes differ")
    if len(w.shape) > 2:
        require(x.shape[:-2] == w.shape[:-2], "the batch axes differ")
    return TensorType(F32, (*x.shape[:-1], w.shape[-2]))


@matmul.reference
def _(x: Array, w: Array) -> Array:
    return np.asarray(x.astype(np.float64) @ w.swapaxes(-1, -2))


@matmul.sharding
def _(x: Tensor, w: Tensor) -> Iterator[Way]:
    last, rows = len(x.shape) - 1, len(w.shape) - 2
    yield Way((None, rows), last)
    yield Way((last, rows + 1), None)
    for axis in range(last):
        yield Way((axis, axis if axis < rows else None), axis)


@matmul.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if len(w.shape) > 2:
        return matmul(dy, flipped(w)), matmul(flipped(dy), flipped(x))
    return (None, None) if w.type.dim else (matmul_transposed(dy, w), outer_sum(dy, x))


def flipped(x: Tensor) -> Tensor:
    """In f32, with its last two axes exchanged."""
    *batch, rows, columns = range(len(x.shape))
    return transpose(x if x.dtype is F32 else cast(x, dtype=F32), axes=(*batch, columns, rows))


@op(matrices=slice(1, 2), rowwise=slice(1))
def matmul_transposed(x: Tensor, w: Tensor) -> TensorType:
    """x[..., n] times w[n, k] itself, of any weight type.

    A block format's scales run the wrong way for this sum, so against one a backend may round both
    to int8: each row of `x` in blocks, and each column of `w` in blocks of 32.
    """
    require_floats(x)
    require(w.dtype is not I32 and len(w.shape) == 2 and not w.type.dim, "w must be a matrix")
    require(x.shape and x.shape[-1] == w.shape[0], "x must have a value for each row of w")
    return TensorType(F32, (*x.shape[:-1], w.width))


@matmul_transposed.reference
def _(x: Array, w: Array) -> Array:
    return np.asarray(x.astype(np.float64) @ w)


matmul_transposed.decomposition(lambda x, w: matmul(x, flipped(w)))


@matmul_transposed.sharding
def _(x: Tensor, w: Tensor) -> list[Way]:
    last = len(x.shape) - 1
    return [Way((None, 1), last), Way((last, 0), None)]


@op()
def outer_sum(a: Tensor, b: Tensor) -> TensorType:
    """The sum of the outer products of each row of a[..., n] with the same row of b[..., k]."""
    require_floats(a, b)
    require(a.shape and b.shape and a.shape[:-1] == b.shape[:-1], "the rows differ in number")
    fixed = not isinstance(a.shape[-1], Dim) and not isinstance(b.shape[-1], Dim)
    require(fixed, "a row needs a fixed length")
    return TensorType(F32, (a.width, b.width))


@outer_sum.reference
def _(a: Array, b: Array) -> Array:
    return np.asarray(a.reshape(-1, a.shape[-1]).T.astype(np.float64) @ b.reshape(-1, b.shape[-1]))


@outer_sum.decomposition
def _(a: Tensor, b: Tensor) -> Tensor:
    """A run-time length cannot become the last axis, so `matmul` cannot sum over it."""
    first = a.type.dim or 1
    rest = math.prod(a.type.bounds[bool(a.type.dim) : -1])
    sums = matmul(*(flipped(x.reshape(first, rest, x.width)) for x in (a, b)))
    return reduce_sum(sums, axis=0).reshape(a.width, b.width)


@outer_sum.sharding
def _(a: Tensor, b: Tensor) -> list[Way]:
    last = len(a.shape) - 1
    return [Way((last, None), 0), Way((None, last), 1)]
