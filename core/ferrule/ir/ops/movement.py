"""The primitives that move values. Each gives a new value: there are no views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from numbers import Integral

import numpy as np

from ferrule.ir.dtypes import F32, I32, WRITABLE, Array
from ferrule.ir.op import computed_type, op, require, require_floats
from ferrule.ir.ops.arithmetic import cast, equal, normal_axis, zeros_like
from ferrule.ir.tensor import OPS, Dim, Shape, Tensor, TensorType, constant
from ferrule.ir.ways import Way, other_axes


def _fixed_axis(x: Tensor, axis: int) -> int:
    axis = normal_axis(x, axis)
    require(not isinstance(x.shape[axis], Dim), f"axis {axis} needs a fixed length")
    return axis


def _resized(x: Tensor, axis: int, length: int) -> Shape:
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


@op()
def reshape(x: Tensor, *, shape: Shape) -> TensorType:
    """The same values in row-major order. A run-time length must stay the first axis."""
    result = TensorType(computed_type(x), tuple(shape))
    require(x.pool is None, "a state keeps its shape")
    require(result.dim == x.type.dim, f"{result} does not keep the run-time length")
    require(math.prod(result.bounds) == math.prod(x.type.bounds), f"{result} has another size")
    return result


@reshape.reference
def _(x: Array, *, shape: Shape) -> Array:
    return x.reshape([len(x) if isinstance(size, Dim) else size for size in shape])


reshape.gradient(lambda dy, y, x, *, shape: dy.reshape(*x.shape))


@reshape.sharding
def _(x: Tensor, *, shape: Shape) -> Iterator[Way]:
    """Axes that have as many values ahead of them. A part's `shape` is that of its result."""

    def starts(bounds: tuple[int, ...]) -> dict[int, int]:
        return {math.prod(bounds[:axis]): axis for axis, size in enumerate(bounds) if size > 1}

    after = starts(TensorType(x.dtype, tuple(shape)).bounds)
    for ahead, axis in starts(x.type.bounds).items():
        if ahead in after:
            yield Way((axis,), after[ahead])


@op()
def transpose(x: Tensor, *, axes: tuple[int, ...]) -> TensorType:
    """Axis i of the result is axis `axes[i]` of `x`."""
    require(all(isinstance(axis, Integral) for axis in axes), "the axes must be integers")
    require(sorted(axes) == list(range(len(x.shape))), f"{axes} is no permutation of the axes")
    return TensorType(computed_type(x), tuple(x.shape[axis] for axis in axes))


@transpose.reference
def _(x: Array, *, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes)


@transpose.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return transpose(dy, axes=tuple(map(axes.index, range(len(axes)))))


@transpose.sharding
def _(x: Tensor, *, axes: tuple[int, ...]) -> list[Way]:
    return [Way((axis,), at) for at, axis in enumerate(axes)]


@op()
def narrow(x: Tensor, *, start: int, stop: int, axis: int = -1) -> TensorType:
    """The slice `start:stop` of one axis."""
    axis = _fixed_axis(x, axis)
    require(isinstance(start, Integral) and isinstance(stop, Integral), "the ends must be integers")
    require(0 <= start < stop <= x.type.bounds[axis], f"{start}:{stop} is out of range")
    return TensorType(computed_type(x), _resized(x, axis, stop - start))


@narrow.reference
def _(x: Array, *, start: int, stop: int, axis: int) -> Array:
    return x.take(range(start, stop), axis)


@narrow.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, *, start: int, stop: int, axis: int) -> Tensor:
    axis = normal_axis(x, axis)
    zero, ones = zeros_like(narrow(dy, start=0, stop=1, axis=axis)), [1] * len(x.shape[axis + 1 :])
    before, after = (
        [zero + constant(np.zeros((length, *ones)))] if length else []
        for length in (start, x.type.bounds[axis] - stop)
    )
    return concat(*before, dy, *after, axis=axis)


narrow.sharding(other_axes)


@op()
def concat(*parts: Tensor, axis: int = -1) -> TensorType:
    """Parts of i32, or else of any weight types, which are decoded to f32."""
    require(parts, "needs at least one tensor")
    axis = _fixed_axis(parts[0], axis)
    others = {_resized(part, _fixed_axis(part, axis), 1) for part in parts}
    require(len(others) == 1, "the other axes differ")
    length = sum(part.type.bounds[axis] for part in parts)
    integers = {part.dtype is I32 for part in parts}
    require(len(integers) == 1, "the types differ")
    return TensorType(I32 if integers.pop() else F32, _resized(parts[0], axis, length))


@concat.reference
def _(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


@concat.gradient
def _(dy: Tensor, y: Tensor, *parts: Tensor, axis: int) -> tuple[Tensor, ...]:
    spans = itertools.pairwise(itertools.accumulate([0, *(x.type.bounds[axis] for x in parts)]))
    return tuple(narrow(dy, start=start, stop=stop, axis=axis) for start, stop in spans)


concat.sharding(other_axes)


@op()
def gather(table: Tensor, indices: Tensor, *, axis: int = 0) -> TensorType:
    """NumPy's `take`, decoded to f32 unless the table is i32. An index must be in range."""
    axis = normal_axis(table, axis)
    require(indices.dtype is I32, "the indices must be i32")
    require(
        not table.dtype.quantized or axis < len(table.shape) - 1,
        "a block format is gathered in whole rows",
    )
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return TensorType(I32 if table.dtype is I32 else F32, shape)


@gather.reference
def _(table: Array, indices: Array, *, axis: int) -> Array:
    return np.asarray(table.take(indices, axis))


@gather.gradient
def _(
    dy: Tensor, y: Tensor, table: Tensor, indices: Tensor, *, axis: int
) -> tuple[Tensor | None, None]:
    """A product with the indices as one-hot rows, so the axis needs a fixed length."""
    axis, bounds = normal_axis(table, axis), table.type.bounds
    if isinstance(table.shape[axis], Dim):
        return None, None
    inner, every = math.prod(bounds[axis + 1 :]), constant(np.arange(bounds[axis]))
    chosen = cast(equal(indices.reshape(*indices.shape, 1), every), dtype=F32)
    if not axis:
        sums = OPS["outer_sum"](chosen, dy.reshape(*indices.shape, inner))
    else:
        picks = math.prod(indices.type.bounds)
        rows = dy.reshape(table.shape[0], math.prod(bounds[1:axis]), picks, inner)
        rows, chosen = transpose(rows, axes=(0, 1, 3, 2)), chosen.reshape(picks, every.width)
        sums = transpose(OPS["matmul_transposed"](rows, chosen), axes=(0, 1, 3, 2))
    return sums.reshape(*table.shape), None


@gather.sharding
def _(table: Tensor, indices: Tensor, *, axis: int) -> Iterator[Way]:
    axis, added = normal_axis(table, axis), len(indices.shape)
    for other in range(len(table.shape)):
        if other != axis:
            yield Way((other, None), other if other < axis else other + added - 1)
    for other in range(added):
        yield Way((None, other), axis + other)


@op(updates=True)
def scatter(pool: Tensor, indices: Tensor, rows: Tensor) -> TensorType:
    """Stores `rows[i]` as row `indices[i]` of the pool, taken as a flat list of its last-axis rows.

    An index must be in range, and must not repeat.
    """
    require_floats(rows)
    require(pool.dtype in WRITABLE and len(pool.shape) >= 2, f"cannot store rows in {pool}")
    require(indices.dtype is I32, "the indices must be i32")
    require(rows.shape == (*indices.shape, pool.width), "needs one row for each index")
    return pool.type


@scatter.reference
def _(pool: Array, indices: Array, rows: Array) -> Array:
    updated = pool.copy()
    updated.reshape(-1, pool.shape[-1])[indices] = rows
    return updated


@scatter.sharding
def _(pool: Tensor, indices: Tensor, rows: Tensor) -> list[Way]:
    return [Way((len(pool.shape) - 1, None, len(rows.shape) - 1), len(pool.shape) - 1)]
