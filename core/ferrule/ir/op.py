"""How an op is declared: a shape rule, a NumPy reference, its gradient, how it is sharded and, for
a composite, a decomposition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from ferrule.errors import GraphError
from ferrule.ir.dtypes import F32, I32, DType
from ferrule.ir.tensor import OPS, Node, Tensor, TensorType
from ferrule.ir.ways import Way

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])
Types = TensorType | tuple[TensorType, ...]

_NONE = slice(0)


class Op(Generic[P]):
    """The rule's signature is the op's: tensors are positional, attributes are keywords."""

    def __init__(
        self,
        name: str,
        rule: Callable[P, Types],
        *,
        updates: bool = False,
        matrices: slice = _NONE,
        rowwise: slice = _NONE,
    ) -> None:
        self.name = name
        self.rule = rule
        self.__doc__ = rule.__doc__
        self.updates = updates
        """Whether it consumes its first input, a state, and gives the next version, in place, as
        its first output."""
        self.matrices = matrices
        """The inputs that it multiplies by, which a backend may want to repack."""
        self.rowwise = rowwise
        """The inputs whose row i alone decides row i of the outputs."""
        self.evaluate: Callable[..., Any] | None = None
        """The reference. A fusion has none of its own: it means what it decomposes into."""
        self.decompose: Callable[..., Tensor | tuple[Tensor, ...]] | None = None
        """The same result from simpler ops. A primitive has none."""
        self.ways: Callable[..., Iterable[Way]] = lambda *inputs, **attrs: ()
        """How several devices can share its work. With none, each does all of it."""
        self.backward: Callable[..., Tensor | tuple[Tensor | None, ...] | None] | None = None
        """See `gradient`. Fusions are made after differentiation, and so have none."""
        OPS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: P.args, **attrs: P.kwargs) -> Tensor:
        (output,) = self.apply(inputs, attrs)
        return output

    def apply(self, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """Adds a node, and gives all its outputs."""
        rule: Callable[..., Types] = self.rule
        attrs = {**(rule.__kwdefaults__ or {}), **attrs}
        try:
            require(
                all(isinstance(tensor, Tensor) for tensor in inputs),
                "positional arguments must be tensors; wrap an array in ir.constant()",
            )
            types = rule(*inputs, **attrs)
            if self.updates:
                require(inputs[0].pool is not None, "the first input must be a state")
                require(inputs[0] not in inputs[1:], "a state cannot be read while it is updated")
        except GraphError as error:
            raise GraphError(f"{self.name}({', '.join(map(repr, inputs))}): {error}") from None
        return Node(self, inputs, attrs, several(types)).outputs

    def reference(self, function: F) -> F:
        """Declares the meaning, on arrays of float32 or int32."""
        self.evaluate = function
        return function

    def decomposition(self, function: F) -> F:
        self.decompose = function
        return function

    def gradient(self, function: F) -> F:
        """Declares `function(dy, y, *inputs, **attrs)`, where `y` is the op's result and `dy` is
        the gradient of its last output. It gives the gradient of each input, which may still be
        broadcast, or None where there is no formula. Those that nobody needs are never computed."""
        self.backward = function
        return function

    def sharding(self, function: F) -> F:
        self.ways = function
        return function


def op(
    *, updates: bool = False, matrices: slice = _NONE, rowwise: slice = _NONE
) -> Callable[[Callable[P, Types]], Op[P]]:
    """Declares an op by its shape rule, whose name it takes."""
    return lambda rule: Op(rule.__name__, rule, updates=updates, matrices=matrices, rowwise=rowwise)


T = TypeVar("T")


def several(results: T | tuple[T, ...]) -> tuple[T, ...]:
    """Rules, references and decompositions give one result bare, and more as a tuple."""
    return results if isinstance(results, tuple) else (results,)


def require(condition: object, message: str) -> None:
    if not condition:
        raise GraphError(message)


def require_floats(*tensors: Tensor) -> None:
    require(all(tensor.dtype is F32 for tensor in tensors), "needs f32 values")


def computed_type(*tensors: Tensor) -> DType:
    """The one type, f32 or i32, that arithmetic on these tensors has."""
    dtype = tensors[0].dtype
    require(dtype in (F32, I32), f"cannot compute on {dtype}; cast it to f32 first")
    require(all(tensor.dtype is dtype for tensor in tensors), "the types differ")
    return dtype
