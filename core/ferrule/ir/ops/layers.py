"""Composites that work on each token by itself: the norm and two rotations."""

from __future__ import annotations

import functools
from numbers import Integral, Real

import numpy as np

from ferrule.ir.dtypes import F32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import reduce_sum, sqrt
from ferrule.ir.ops.movement import concat, narrow
from ferrule.ir.ops.products import matmul
from ferrule.ir.tensor import Dim, Tensor, TensorType, constant
from ferrule.ir.ways import Way, other_axes
from ferrule.ir.weight import Weight

HADAMARD_SIZES = tuple(2**power for power in range(1, 10))


@op(rowwise=slice(1))
def rms_norm(x: Tensor, gain: Tensor, *, eps: float) -> TensorType:
    require_floats(x, gain)
    require(isinstance(eps, Real), "eps must be a number")
    require(x.shape and gain.shape == (x.width,), "the gain must be as long as a row")
    return x.type


@rms_norm.reference
def _(x: Array, gain: Array, *, eps: float) -> Array:
    mean_square = np.square(x, dtype=np.float64).mean(-1, keepdims=True)
    return np.asarray(x / np.sqrt(mean_square + eps) * gain)


@rms_norm.decomposition
def _(x: Tensor, gain: Tensor, *, eps: float) -> Tensor:
    return x / sqrt(reduce_sum(x * x) / x.width + eps) * gain


@rms_norm.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, gain: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
    factor, gained = 1 / sqrt(reduce_sum(x * x) / x.width + eps), dy * gain
    along = reduce_sum(gained * x) * factor * factor / x.width
    return (gained - x * along) * factor, dy * (x * factor)


@rms_norm.sharding
def _(x: Tensor, gain: Tensor, *, eps: float) -> list[Way]:
    return [Way((axis, None), axis) for axis in range(len(x.shape) - 1)]


@op(rowwise=slice(1))
def hadamard(x: Tensor, *, size: int) -> TensorType:
    """Turns each `size` values of a row by Sylvester's Hadamard matrix, over sqrt(size).

    That keeps dot products, spreads a large value over its neighbours, and undoes itself.
    """
    require_floats(x)
    require(
        isinstance(size, Integral) and size in HADAMARD_SIZES,
        f"the size must be a power of two from 2 to {HADAMARD_SIZES[-1]}",
    )
    fixed = x.shape and not isinstance(x.shape[-1], Dim)
    require(fixed and x.width % size == 0, "the size does not divide a row")
    return x.type


def _sylvester(size: int) -> Array:
    signs = np.ones((1, 1))
    while len(signs) < size:
        signs = np.block([[signs, signs], [signs, -signs]])
    return np.asarray(signs / np.sqrt(size))


@hadamard.reference
def _(x: Array, *, size: int) -> Array:
    return np.asarray(x.reshape(-1, size) @ _sylvester(size)).reshape(x.shape)


@hadamard.decomposition
def _(x: Tensor, *, size: int) -> Tensor:
    runs = x.reshape(*x.shape[:-1], x.width // size, size)
    return matmul(runs, constant(_sylvester_weight(size))).reshape(*x.shape)


@functools.cache
def _sylvester_weight(size: int) -> Weight:
    """All layers then share one upload."""
    return Weight("hadamard", F32, (size, size), F32.encode(_sylvester(size)))


hadamard.gradient(lambda dy, y, x, *, size: hadamard(dy, size=size))
hadamard.sharding(other_axes)


@op(rowwise=slice(3))
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool, offset: int = 0) -> TensorType:
    """Rotates n pairs of each head of x[tokens, heads, head_dim], from `offset` on.

    `cos` and `sin` are [tokens, n]: every layer shares them, and they hold whatever scaling the
    model uses. Pair i is (2i, 2i + 1) if `adjacent`, and (i, i + n) if not.
    """
    require_floats(x, cos, sin)
    require(len(x.shape) == 3, "x must be [tokens, heads, head_dim]")
    require(len(cos.shape) == 2 and cos.shape == sin.shape, "cos and sin must be [tokens, pairs]")
    require(cos.shape[0] == x.shape[0], "the token counts differ")
    require(isinstance(offset, Integral), "the offset must be an integer")
    require(0 <= offset <= x.width - 2 * cos.width, "the pairs do not fit in a head")
    return x.type


@rope.reference
def _(x: Array, cos: Array, sin: Array, *, adjacent: bool, offset: int) -> Array:
    pairs = cos.shape[-1]
    first = offset + np.arange(pairs) * (2 if adjacent else 1)
    second = first + (1 if adjacent else pairs)
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[:, None]
    result = x.copy()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@rope.decomposition
def _(x: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool, offset: int) -> Tensor:
    tokens, heads, _ = x.shape
    pairs, stop = cos.width, offset + 2 * cos.width
    # The two members of a pair get an axis of their own.
    axis, paired, angles = (3, (pairs, 2), (pairs, 1)) if adjacent else (2, (2, pairs), (1, pairs))
    inner = narrow(x, start=offset, stop=stop).reshape(tokens, heads, *paired)
    a, b = (narrow(inner, start=i, stop=i + 1, axis=axis) for i in range(2))
    cos, sin = cos.reshape(tokens, 1, *angles), sin.reshape(tokens, 1, *angles)
    turned = concat(a * cos - b * sin, a * sin + b * cos, axis=axis)
    before = [narrow(x, start=0, stop=offset)] if offset else []
    after = [narrow(x, start=stop, stop=x.width)] if stop < x.width else []
    return concat(*before, turned.reshape(tokens, heads, 2 * pairs), *after)


@rope.gradient
def _(
    dy: Tensor, y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *, adjacent: bool, offset: int
) -> tuple[Tensor, None, None]:
    return rope(dy, cos, -sin, adjacent=adjacent, offset=offset), None, None


rope.sharding(lambda *inputs, **attrs: [Way((1, None, None), 1)])
