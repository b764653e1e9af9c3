"""The primitives that compute: element-wise ops and reductions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np

from ferrule.ir.dtypes import F32, I32, Array, DType, array_type
from ferrule.ir.op import Op, computed_type, op, require, require_floats
from ferrule.ir.tensor import Dim, Shape, Tensor, TensorType, constant
from ferrule.ir.ways import Way, elementwise, other_axes


def _broadcast(*tensors: Tensor) -> Shape:
    shape: list[int | Dim] = []
    for sizes in itertools.zip_longest(*(tensor.shape[::-1] for tensor in tensors), fillvalue=1):
        stretched = set(sizes) - {1}
        require(len(stretched) <= 1, "the shapes do not broadcast")
        shape.append(stretched.pop() if stretched else 1)
    return tuple(shape[::-1])


def _unary(name: str, function: Callable[..., Any]) -> Op[[Tensor]]:
    def rule(x: Tensor, /) -> TensorType:
        require_floats(x)
        return x.type

    declared = Op(name, rule, rowwise=slice(1))
    declared.reference(function)
    declared.sharding(elementwise)
    return declared


def _binary(
    name: str, function: Callable[..., Any], result: DType | None = None
) -> Op[[Tensor, Tensor]]:
    def rule(a: Tensor, b: Tensor, /) -> TensorType:
        dtype = computed_type(a, b)
        return TensorType(result or dtype, _broadcast(a, b))

    declared = Op(name, rule, rowwise=slice(2))
    declared.reference(function)
    declared.sharding(elementwise)
    return declared


def _reduction(name: str, function: Callable[[Array, int], Array]) -> Op[...]:
    def rule(x: Tensor, *, axis: int = -1) -> TensorType:
        """Reduces `axis` to length 1."""
        shape = list(x.shape)
        shape[normal_axis(x, axis)] = 1
        return TensorType(computed_type(x), tuple(shape))

    declared = Op(name, rule)
    declared.reference(lambda x, *, axis: function(x, axis))
    declared.sharding(other_axes)
    return declared


def normal_axis(x: Tensor, axis: int) -> int:
    require(isinstance(axis, Integral), "the axis must be an integer")
    require(-len(x.shape) <= axis < len(x.shape), f"there is no axis {axis}")
    return axis % len(x.shape)


def _divide(a: Array, b: Array) -> Array:
    """Integers round down, and give 0 for a divisor of 0."""
    return a // b if a.dtype == np.int32 else a / b


def _largest(x: Array, axis: int) -> Array:
    lowest = np.iinfo(np.int32).min if x.dtype == np.int32 else -np.inf
    return np.asarray(x.max(axis, keepdims=True, initial=lowest))


exp = _unary("exp", np.exp)
log = _unary("log", np.log)
sqrt = _unary("sqrt", np.sqrt)
sin = _unary("sin", np.sin)
cos = _unary("cos", np.cos)

add = _binary("add", np.add)
sub = _binary("sub", np.subtract)
mul = _binary("mul", np.multiply)
div = _binary("div", _divide)
maximum = _binary("maximum", np.maximum)
less = _binary("less", np.less, I32)

reduce_sum = _reduction("reduce_sum", lambda x, axis: x.sum(axis, keepdims=True))
reduce_max = _reduction("reduce_max", _largest)

exp.gradient(lambda dy, y, x: dy * y)
log.gradient(lambda dy, y, x: dy / x)
sqrt.gradient(lambda dy, y, x: dy / y * 0.5)
sin.gradient(lambda dy, y, x: dy * cos(x))
cos.gradient(lambda dy, y, x: -dy * sin(x))

add.gradient(lambda dy, y, a, b: (dy, dy))
sub.gradient(lambda dy, y, a, b: (dy, -dy))
mul.gradient(lambda dy, y, a, b: (dy * b, dy * a))
div.gradient(lambda dy, y, a, b: (dy / b, -dy * y / b))
maximum.gradient(lambda dy, y, a, b: _shared_out(dy, less(b, a)))

reduce_sum.gradient(lambda dy, y, x, *, axis: dy + zeros_like(x))


@reduce_max.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """Equal largest values share it."""
    largest = cast(1 - less(x, y), dtype=F32)
    return largest * (dy / reduce_sum(largest, axis=axis))


def _shared_out(dy: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
    return where(condition, dy, constant(0.0)), where(condition, constant(0.0), dy)


def zeros_like(x: Tensor) -> Tensor:
    """In f32, for a shape with a run-time length, which no constant can have."""
    return cast(less(x, x), dtype=F32)


def length_of(x: Tensor) -> Tensor:
    """That of the first axis, for integers with one value in each row."""
    return reduce_sum(x * 0 + 1, axis=0).reshape()


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def equal(a: Tensor, b: Tensor) -> Tensor:
    """Of integers. It is no op of its own, so that a backend has one less to write."""
    return 1 - less(a, b) - less(b, a)


@reduce_sum.sharding
def _(x: Tensor, *, axis: int) -> list[Way]:
    return [*other_axes(x, axis=axis), Way((normal_axis(x, axis),), None)]


@op(rowwise=slice(3))
def where(condition: Tensor, a: Tensor, b: Tensor) -> TensorType:
    """`a` where `condition` is not 0, and `b` elsewhere."""
    require(condition.dtype is I32, "the condition must be i32")
    return TensorType(computed_type(a, b), _broadcast(condition, a, b))


where.reference(np.where)
where.sharding(elementwise)
where.gradient(lambda dy, y, condition, a, b: (None, *_shared_out(dy, condition)))


@op(rowwise=slice(1))
def cast(x: Tensor, *, dtype: DType) -> TensorType:
    """Any type to f32, or f32 to i32, toward zero."""
    require(dtype is F32 or (x.dtype, dtype) == (F32, I32), f"cannot cast {x.dtype} to {dtype}")
    return TensorType(dtype, x.shape)


@cast.reference
def _(x: Array, *, dtype: DType) -> Array:
    return x.astype(array_type(dtype))


cast.sharding(elementwise)
cast.gradient(lambda dy, y, x, *, dtype: dy)


@op()
def top_k(x: Tensor, *, k: int) -> TensorType:
    """The indices of each row's `k` largest values, largest first; of equals, the earliest."""
    require_floats(x)
    require(x.shape and not isinstance(x.shape[-1], Dim), "the last axis needs a fixed length")
    require(isinstance(k, Integral) and 1 <= k <= x.width, f"k={k} is out of range")
    return TensorType(I32, (*x.shape[:-1], k))


@top_k.reference
def _(x: Array, *, k: int) -> Array:
    return np.argsort(-x, axis=-1, kind="stable")[..., :k]


top_k.sharding(other_axes)
