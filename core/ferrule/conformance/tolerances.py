"""How far a result may be from the reference. Each bound is worked out for each element, from the
op's inputs and from the roundings that a backend is allowed; none is fitted to a backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import ir
from ferrule.ir import F16, F32, I32, Q8_0, Array, DType, Graph, Node, Tensor
from ferrule.ir.tensor import OPS

ULP = 2.0**-23
"""One step of a float32, relative to its value."""
TINY = 2.0**-126
"""Anything smaller is subnormal, and may be flushed to zero."""
HALF = 2.0**-10
"""One step of a float16. A whole step, since a GPU may round toward zero."""
HALF_TINY = 2.0**-24
INT8 = 1 / 127
"""One step of an int8, relative to the largest value in its block."""
BLOCK = 32

_SPREAD = 4
"""Many independent roundings stay within this many times the root of their summed squared bounds.
That is about 7 standard deviations."""

_WHOLE_F32 = 1024 * ULP

Allow = Callable[[Tensor], Array]


@dataclass(frozen=True)
class Use:
    """One output of a node, with the reference's values in float64."""

    node: Node
    arguments: list[Array]
    result: Array
    index: int


def _meaning(name: str, *arguments: Array, **attrs: Any) -> Array:
    reference = OPS[name].evaluate
    assert reference
    return np.asarray(reference(*arguments, **attrs))


def _peaks(x: Array, block: int = BLOCK) -> Array:
    """For each value, the largest magnitude in its block."""
    blocks = np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    return np.asarray(blocks.max(-1).repeat(block, -1))


def _summing(terms: int) -> float:
    """The error of a float32 sum in any order, relative to the sum of the magnitudes."""
    return (4 + math.sqrt(terms)) * ULP


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(a @ b.swapaxes(-1, -2))


def _scattered(errors: Array, w: Array) -> Array:
    """What independent `errors` of a row add to its products with the rows of `w`."""
    return np.asarray(np.minimum(_dot(errors, w), _SPREAD * np.sqrt(_dot(errors**2, w**2))))


def _product(x: Array, w: Array, dtype: DType, inherited: float = 0) -> Array:
    """`inherited` is the relative error that `x` comes with."""
    x, w = np.abs(x), np.abs(w)
    rounding = 2 * HALF * x + HALF_TINY * (x > 0)  # Once for x, and once for the decoded weight.
    if dtype.quantized:
        # A kernel may multiply by the codes and take the zero or minimum off afterwards, so an
        # error counts against the weights' range and not against the one weight.
        w = _peaks(w)
        rounding += np.minimum(_peaks(x) * INT8 / 2, x)
    allowed = (_summing(x.shape[-1]) + inherited) * _dot(x, w)
    return allowed + _scattered(rounding, w) if dtype is F16 or dtype.quantized else allowed


def _norm(width: int) -> float:
    """Half of the sum's error, then a root, two divisions and a product."""
    return _summing(width) / 2 + 12 * ULP


def _normed_product(use: Use, index: int) -> tuple[Array, Array]:
    x, gain, *weights = use.arguments
    normed = _meaning("rms_norm", x, gain, **use.node.attrs)
    w, dtype = weights[index], use.node.inputs[2 + index].dtype
    return _dot(normed, w), _product(normed, w, dtype, _norm(len(gain)))


def _gate(gate: Array, up: Array) -> Array:
    result = np.abs(_meaning("glu", gate, up))
    return np.asarray((10 + 2 * np.abs(gate)) * ULP * result + 4 * TINY * np.abs(gate * up))


def _norm_glu(use: Use) -> Array:
    (gate, gate_error), (up, up_error) = _normed_product(use, 0), _normed_product(use, 1)
    silu = np.abs(_meaning("glu", gate, np.ones(())))
    steepest = 1.1
    inherited = steepest * gate_error * (np.abs(up) + up_error) + silu * up_error
    return np.asarray(inherited + _gate(gate, up))


def _matmul_add(use: Use) -> Array:
    x, residual, w = use.arguments
    # The residual may be where the sum starts.
    return _product(x, w, use.node.inputs[2].dtype) + _summing(x.shape[-1]) * np.abs(residual)


def _rotation(x: Array, cos: Array, sin: Array, attrs: Mapping[str, Any]) -> Array:
    terms = _meaning("rope", x, cos, 0 * sin, **attrs), _meaning("rope", x, 0 * cos, sin, **attrs)
    return np.asarray(2 * ULP * (np.abs(terms[0]) + np.abs(terms[1])))


def _storing(x: Array, dtype: DType) -> Array:
    if dtype is Q8_0:  # A step of the code, and a step of the scale.
        return _peaks(x) * (INT8 + 2 * HALF) + 127 * HALF_TINY
    return np.abs(x) * HALF + HALF_TINY if dtype is F16 else np.zeros(x.shape)


def _update(use: Use) -> Array:
    """The op itself puts each row's allowance in its place, and leaves the other rows none."""
    name, dtype = use.node.op.name, use.node.inputs[0].dtype
    untouched = np.zeros(use.result.shape)
    if name == "scatter":
        _, indices, rows = use.arguments
        return _meaning(name, untouched, indices, _storing(rows, dtype))
    _, x, slots, *angles = use.arguments
    allowed = _storing(x, dtype)
    if angles:
        cos, sin = angles
        turned = _meaning("rope", x, cos, sin, **use.node.attrs)
        allowed = _storing(turned, dtype) + _rotation(x, cos, sin, use.node.attrs)
    return _meaning("cache_write", untouched, allowed, slots)


def _attention(use: Use) -> Array:
    q, sequences, positions, ends, table, keys, values = use.arguments
    scale, window = use.node.attrs["scale"], use.node.attrs["window"]
    _, kv_heads, page_size, width = keys.shape
    # Twice: a q8_0 pool is rounded again as it is decoded.
    half = 0 if all(pool.dtype is F32 for pool in use.node.inputs[5:]) else 2 * HALF
    allowed = np.zeros(use.result.shape)
    for sequence in np.unique(sequences[ends > 0]):
        rows = np.flatnonzero(sequences == sequence)
        at = np.arange(ends[rows].max())
        seen = (at < ends[rows, None]) & ((at > positions[rows, None] - window) | (not window))
        places = table[sequence, at // page_size], slice(None), at % page_size
        k, v = (np.nan_to_num(pool[places]).swapaxes(0, 1)[:, None] for pool in (keys, values))
        grouped = q[rows].swapaxes(0, 1).reshape(kv_heads, -1, len(rows), width) * scale
        scores = np.where(seen, _dot(grouped, k), -1e300)
        scores -= scores.max(-1, keepdims=True)
        weights = np.exp(scores) * seen
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
        # A score's error is the relative error of its weight, to which exp and the sum add.
        drift = _summing(width) * _dot(np.abs(grouped), np.abs(k))
        drift += half * _scattered(np.abs(grouped), np.abs(k))
        errors = weights * (np.expm1(drift) + (6 - 2 * scores) * ULP + _summing(len(at)))
        # It moves the result by its share of the distance to that key's value.
        moved = errors @ np.abs(v) + errors.sum(-1, keepdims=True) * np.abs(weights @ v)
        moved += half * (weights @ np.abs(v))
        allowed[rows] = moved.reshape(q.shape[1], len(rows), -1).swapaxes(0, 1)
    return allowed


def _decoding(use: Use) -> Array:
    dtype = use.node.inputs[0].dtype
    if dtype.quantized:
        return 8 * ULP * _peaks(use.result, dtype.block)
    return np.asarray(np.abs(use.result) * (ULP if dtype is I32 else 0))


def _reduce_sum(use: Use) -> Array:
    (x,), axis = use.arguments, use.node.attrs["axis"]
    return np.asarray(_summing(x.shape[axis]) * np.abs(x).sum(axis, keepdims=True))


def _steps(count: float) -> Callable[[Use], Array]:
    return lambda use: np.asarray(count * ULP * np.abs(use.result))


@dataclass(frozen=True)
class Tolerance:
    ops: tuple[str, ...]
    bound: str
    reason: str
    allowed: Callable[[Use], Array]


TOLERANCES = (
    Tolerance(
        (
            *("reshape", "transpose", "narrow", "concat"),
            *("maximum", "less", "where", "reduce_max", "top_k"),
        ),
        "Exact, as is every i32 result",
        "They only move or choose values",
        _steps(0),
    ),
    Tolerance(("add", "sub", "mul"), "1 ULP", "Either direction of rounding", _steps(1)),
    Tolerance(("div", "sqrt"), "5 ULP", "A GPU multiplies by a rounded reciprocal", _steps(5)),
    Tolerance(
        ("exp",),
        "4 + 2 abs(x) ULP",
        "A GPU takes `exp2` of a rounded product",
        lambda use: (4 + 2 * np.abs(use.arguments[0])) * ULP * np.abs(use.result),
    ),
    Tolerance(
        ("log",),
        "4 ULP of max(abs(y), 1)",
        "Near 1, a GPU's error is absolute",
        lambda use: 4 * ULP * np.maximum(np.abs(use.result), 1),
    ),
    Tolerance(
        ("sin", "cos"),
        "16 ULP of 1, and 2 ULP of x",
        "A GPU's error is absolute, and it reduces the angle in float32",
        lambda use: (16 + 2 * np.abs(use.arguments[0])) * ULP,
    ),
    Tolerance(
        ("cast", "gather"),
        "From floats, exact. From i32, 1 ULP. From a block format, 8 ULP of the block's largest",
        "The scales may be multiplied in any order",
        _decoding,
    ),
    Tolerance(
        ("reduce_sum",),
        "4 + sqrt(n) ULP of the sum of the n magnitudes",
        "A float32 sum in any order",
        _reduce_sum,
    ),
    Tolerance(
        ("matmul",),
        "f32 and bf16: as a sum. f16: also 2 f16 steps of each term. Block formats: also half an "
        "int8 step of each activation",
        "Tensor cores take f16; integer dot products take int8 activations in blocks of 32",
        lambda use: _product(use.arguments[0], use.arguments[1], use.node.inputs[1].dtype),
    ),
    Tolerance(
        ("rms_norm",),
        "14 + sqrt(n) / 2 ULP",
        "The root of a sum, then divisions",
        lambda use: _norm(use.result.shape[-1]) * np.abs(use.result),
    ),
    Tolerance(
        ("glu",),
        "10 + 2 abs(gate) ULP",
        "An `exp` and a division",
        lambda use: _gate(*use.arguments),
    ),
    Tolerance(
        ("rope",),
        "2 ULP of the two terms",
        "Two products and a sum, fused or not",
        lambda use: _rotation(use.arguments[0], use.arguments[1], use.arguments[2], use.node.attrs),
    ),
    Tolerance(
        ("scatter", "cache_write", "rope_write"),
        "f32: exact. f16 and q8_0: one step. `rope_write` adds `rope`'s. Other rows: exact",
        "Either direction of rounding",
        _update,
    ),
    Tolerance(
        ("attention",),
        "f32 pools: two sums and an `exp`. Other pools: also 2 f16 steps of each term of both sums",
        "Tensor cores take queries, keys, probabilities and values in f16",
        _attention,
    ),
    Tolerance(
        ("norm_matmul",),
        "`matmul`'s and `rms_norm`'s",
        "It means its parts",
        lambda use: _normed_product(use, use.index)[1],
    ),
    Tolerance(("norm_glu",), "`norm_matmul`'s, through `glu`", "It means its parts", _norm_glu),
    Tolerance(("matmul_add",), "`matmul`'s, with one more term", "It means its parts", _matmul_add),
    Tolerance(
        ("scan",),
        "As a whole graph in f32",
        "Its body is a graph",
        lambda use: _WHOLE_F32 * _magnitude(use.result),
    ),
)

BY_OP = {name: tolerance for tolerance in TOLERANCES for name in tolerance.ops}


def by_op(values: Mapping[Tensor, Array]) -> Allow:
    """Each tensor gets the tolerance of the op that made it."""

    def wide(tensor: Tensor) -> Array:
        return values[tensor] if tensor.dtype is I32 else values[tensor].astype(np.float64)

    def allow(tensor: Tensor) -> Array:
        node = tensor.origin
        if tensor.dtype is I32 or not isinstance(node, Node):
            return np.zeros(())
        with np.errstate(all="ignore"):
            use = Use(node, [*map(wide, node.inputs)], wide(tensor), node.outputs.index(tensor))
            allowed = BY_OP[node.op.name].allowed(use)
        # An infinite input gives an exact result, such as exp(-inf).
        return np.where(np.isfinite(allowed), allowed, 0) + TINY

    return allow


def overall(graph: Graph, values: Mapping[Tensor, Array]) -> Allow:
    """A whole graph is a few dozen ops deep, and its coarsest rounding decides its error."""
    weights = {node.inputs[1].dtype for node in graph.nodes if node.op is ir.matmul}
    pools = {pool.dtype for pool in graph.states.values()}
    share = _WHOLE_F32
    if any(dtype.quantized for dtype in weights):
        share = 16 * INT8
    elif Q8_0 in pools:
        share = 8 * INT8
    elif F16 in weights | pools:
        share = 16 * HALF
    return lambda tensor: share * _magnitude(values[tensor])


def _magnitude(values: Array) -> Array:
    """The root mean square, or a value's own size if that is larger. Zeros do not count, since a
    pool's unwritten rows say nothing of the size of the others."""
    rms = np.sqrt(np.square(values, dtype=np.float64).sum() / max(np.count_nonzero(values), 1))
    return np.asarray(np.maximum(np.abs(values), rms))
