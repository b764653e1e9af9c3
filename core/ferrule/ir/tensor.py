"""Tensors, and the nodes that compute them. Both are immutable: the graph is SSA."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ferrule.errors import GraphError
from ferrule.ir.dtypes import F32, I32, DType
from ferrule.ir.weight import Weight

if TYPE_CHECKING:
    from ferrule.ir.op import Op

MAX_RANK = 6

OPS: dict[str, Op[...]] = {}
"""Every declared op, by name."""


@dataclass(frozen=True)
class Dim:
    """A length that is known only at run time. Memory is planned for `limit`; work follows the
    real length, so a half-empty batch costs half."""

    name: str
    limit: int

    def __repr__(self) -> str:
        return f"{self.name}<={self.limit}"


Shape = tuple[int | Dim, ...]


@dataclass(frozen=True)
class TensorType:
    """A dense, row-major tensor. Only its first axis may be a `Dim`, so strides are constant."""

    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise GraphError(f"{self} has more than {MAX_RANK} axes.")
        for axis, size in enumerate(self.shape):
            if isinstance(size, Dim) and axis > 0:
                raise GraphError(f"In {self}, only the first axis may have a run-time length.")
            bound = size.limit if isinstance(size, Dim) else size
            if not isinstance(bound, int) or bound < 1:
                raise GraphError(f"In {self}, every length must be a positive integer.")
        width = self.shape[-1] if self.shape else 1
        if self.dtype.quantized and (isinstance(width, Dim) or width % self.dtype.block):
            raise GraphError(f"The last axis of {self} is no multiple of {self.dtype.block}.")

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(repr, self.shape))}]"

    @cached_property
    def dim(self) -> Dim | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], Dim) else None

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """The largest shape."""
        return tuple(size.limit if isinstance(size, Dim) else size for size in self.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.bounds)

    def resolve(self, extents: Mapping[str, int]) -> tuple[int, ...]:
        """The shape in a run whose `Dim`s have these lengths."""
        dim, bounds = self.dim, self.bounds
        return (extents[dim.name], *bounds[1:]) if dim else bounds


@dataclass(frozen=True)
class Input:
    """An array that the caller gives for each run."""

    name: str


@dataclass(frozen=True)
class State:
    """A pool that stays on the device between runs, and starts as zeros."""

    name: str


class Tensor:
    __slots__ = ("__weakref__", "origin", "pool", "type")
    __array_ufunc__ = None  # NumPy scalars then leave `scalar * tensor` to us.

    def __init__(self, type: TensorType, origin: Node | Input | State | Weight) -> None:
        self.type = type
        self.origin = origin
        self.pool = origin if isinstance(origin, State) else None
        """The state that this is a version of, if any."""

    def __repr__(self) -> str:
        return (
            f"@{self.origin.name}:{self.type}"
            if isinstance(self.origin, Weight)
            else repr(self.type)
        )

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def width(self) -> int:
        """The length of the last axis."""
        return self.type.bounds[-1]

    def _lift(self, other: Tensor | float) -> Tensor:
        if isinstance(other, Tensor):
            return other
        if not isinstance(other, Real):
            raise GraphError(f"A tensor cannot take {type(other).__name__}; use ir.constant().")
        return constant(other if self.dtype is I32 else float(other))

    def __add__(self, other: Tensor | float) -> Tensor:
        return OPS["add"](self, self._lift(other))

    def __sub__(self, other: Tensor | float) -> Tensor:
        return OPS["sub"](self, self._lift(other))

    def __mul__(self, other: Tensor | float) -> Tensor:
        return OPS["mul"](self, self._lift(other))

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return OPS["div"](self, self._lift(other))

    def __rsub__(self, other: float) -> Tensor:
        return self._lift(other) - self

    def __rtruediv__(self, other: float) -> Tensor:
        return self._lift(other) / self

    def __neg__(self) -> Tensor:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__

    def reshape(self, *shape: int | Dim) -> Tensor:
        return OPS["reshape"](self, shape=shape)


class Node:
    """One use of an op. Nodes run in the order in which they were made."""

    __slots__ = ("_outputs", "attrs", "inputs", "op", "serial", "types")
    _serials = itertools.count()

    def __init__(
        self,
        op: Op[...],
        inputs: Sequence[Tensor],
        attrs: Mapping[str, Any],
        types: Sequence[TensorType],
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.attrs = attrs
        self.types = tuple(types)
        self.serial = next(self._serials)
        self._outputs: list[weakref.ref[Tensor] | None] = [None] * len(self.types)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """Held weakly, since each holds this node: with a cycle, a dropped graph would keep its
        weights' file mapped until the collector ran. One that nobody holds is made anew."""
        outputs = []
        for index, reference in enumerate(self._outputs):
            tensor = reference() if reference else None
            if tensor is None:
                tensor = Tensor(self.types[index], self)
                if self.op.updates and index == 0:
                    tensor.pool = self.inputs[0].pool
                self._outputs[index] = weakref.ref(tensor)
            outputs.append(tensor)
        return tuple(outputs)

    def __repr__(self) -> str:
        return f"{self.op.name}({', '.join(map(repr, self.inputs))})"

    def over(self, inputs: Sequence[Tensor]) -> Node:
        """The same op on other tensors of the same types."""
        return Node(self.op, inputs, self.attrs, self.types)


def _leaf_type(name: str, shape: Sequence[int | Dim], dtype: DType) -> TensorType:
    if not isinstance(shape, Sequence) or not isinstance(dtype, DType):
        raise GraphError(f"{name} needs a list of lengths and a type such as ir.F32.")
    return TensorType(dtype, tuple(shape))


def input(name: str, shape: Sequence[int | Dim], dtype: DType = F32) -> Tensor:
    """An array that the caller passes by name: float32 or int32."""
    if dtype not in (F32, I32):
        raise GraphError(f"Input {name} must be ir.F32 or ir.I32, not {dtype!r}.")
    return Tensor(_leaf_type(name, shape, dtype), Input(name))


def state(name: str, shape: Sequence[int | Dim], dtype: DType = F32) -> Tensor:
    """A pool that keeps its values from run to run, and changes only through update ops."""
    return Tensor(_leaf_type(name, shape, dtype), State(name))


def constant(values: Weight | ArrayLike, name: str = "") -> Tensor:
    """A weight, or a copy of `values`: int32 if they are integers, and float32 if not."""
    if not isinstance(values, Weight):
        array = np.array(values)
        if array.dtype.kind not in "iubf":
            raise GraphError(f"A constant is made of real numbers, not of {array.dtype}.")
        dtype = I32 if array.dtype.kind in "iub" else F32
        if dtype is I32 and (array.astype(np.int32) != array).any():
            raise GraphError("A constant has integers that do not fit in 32 bits.")
        values = Weight(name, dtype, array.shape, dtype.encode(array))
    return Tensor(TensorType(values.dtype, values.shape), values)
