"""How far a result may be from the reference. Each bound is worked out for each element, from the
op's inputs and from the roundings that a backend is allowed; none is fitted to a backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ferrule.conformance.bounds import (
    caches,
    delta_gradient,
    gates,
    losses,
    products,
    recurrent,
    spans,
    windows,
)
from ferrule.conformance.bounds.floats import HALF, INT8, TINY, ULP, Use, norming, peaks, summing
from ferrule.ir import F16, I32, Q8_0, Array, DType, Graph, Node, Tensor

_WHOLE_F32 = 1024 * ULP

Allow = Callable[[Tensor], Array]


def _decoding(values: Array, dtype: DType) -> Array:
    if dtype.quantized:
        return 8 * ULP * peaks(values, dtype.block)
    return np.asarray(np.abs(values) * (ULP if dtype is I32 else 0))


def _concat(use: Use) -> Array:
    parts = map(_decoding, use.arguments, (part.dtype for part in use.node.inputs))
    return np.concatenate([*parts], use.node.attrs["axis"])


def _reduce_sum(use: Use) -> Array:
    (x,), axis = use.arguments, use.node.attrs["axis"]
    return np.asarray(summing(x.shape[axis]) * np.abs(x).sum(axis, keepdims=True))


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
        ("reshape", "transpose", "narrow", "maximum", "less", "where", "reduce_max", "top_k"),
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
        lambda use: _decoding(use.result, use.node.inputs[0].dtype),
    ),
    Tolerance(("concat",), "`cast`'s, for each part", "It decodes its parts", _concat),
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
        lambda use: products.product(use.arguments[0], use.arguments[1], use.node.inputs[1].dtype),
    ),
    Tolerance(
        ("rms_norm",),
        "14 + sqrt(n) / 2 ULP",
        "The root of a sum, then divisions",
        lambda use: norming(use.result.shape[-1]) * np.abs(use.result),
    ),
    Tolerance(
        ("hadamard",),
        "As a sum of `size` terms, and 2 ULP",
        "Butterflies or a matrix, and a rounded scale",
        products.hadamard,
    ),
    Tolerance(
        ("glu",),
        "silu and sigmoid: 10 + 2 abs(gate) ULP. clamped: 12 + 6 abs(gate) ULP. gelu: 10 ULP, and "
        "8 ULP of gate * up. normal: 32 ULP of up",
        "An `exp` and a division. 1 + tanh and 1 + erf cancel, so their errors are absolute",
        lambda use: gates.gate(use.arguments[0], use.arguments[1], **use.node.attrs),
    ),
    Tolerance(
        ("rope",),
        "2 ULP of the two terms",
        "Two products and a sum, fused or not",
        lambda use: caches.rotation(*use.arguments, **use.node.attrs),
    ),
    Tolerance(
        ("scatter", "cache_write", "rope_write"),
        "f32: exact. f16 and q8_0: one step. q4_0: the nearest code, or either within 1/64 of a "
        "step of a tie. `rope_write` adds `rope`'s. Other rows: exact",
        "Either direction of rounding, of a value or of its block's scale",
        caches.update,
    ),
    Tolerance(
        ("attention", "sink_attention"),
        "f32 pools: two sums and an `exp`. Other pools: also 2 f16 steps of each term of both sums",
        "Tensor cores take queries, keys, probabilities and values in f16",
        caches.attention,
    ),
    Tolerance(
        ("route",),
        "Ids: exact. Weights: 12 + 3 abs(exponent) ULP, and the error of each divisor's sum",
        "An `exp` and divisions. No case has unequal sums of score and bias within 2^-16",
        gates.route,
    ),
    Tolerance(
        ("expert_matmul",),
        "`matmul`'s",
        "One product for each slot",
        lambda use: products.expert_product(use, 0)[1],
    ),
    Tolerance(
        ("expert_sum",),
        "`matmul`'s, over the terms of all the slots",
        "A slot's weight may come before or after its product",
        products.expert_sum,
    ),
    Tolerance(
        ("causal_conv",),
        "A sum of the taps, through `glu`. The state: exact",
        "The state is a copy of inputs",
        recurrent.causal_conv,
    ),
    Tolerance(
        ("delta_net",),
        "Each token adds about 50 + 2 sqrt(key width) ULP of a column's length, which decays with "
        f"the state, and 2 ULP of the sum of the last {recurrent.CHUNK} decays' logarithms",
        "Float32 throughout. A chunked form takes differences of running sums of the logarithms",
        recurrent.delta_net,
    ),
    Tolerance(
        ("norm_matmul",),
        "`matmul`'s and `rms_norm`'s",
        "It means its parts",
        lambda use: products.normed_product(use, use.index)[1],
    ),
    Tolerance(
        ("norm_glu",), "`norm_matmul`'s, through `glu`", "It means its parts", products.norm_glu
    ),
    Tolerance(
        ("expert_glu",), "`matmul`'s, through `glu`", "It means its parts", products.expert_glu
    ),
    Tolerance(
        ("matmul_add",), "`matmul`'s, with one more term", "It means its parts", products.matmul_add
    ),
    Tolerance(
        ("matmul_transposed", "expert_transposed"),
        "f32 and bf16: as a sum. f16: also 2 f16 steps of each term. Block formats: also half an "
        "int8 step of each value of x and of w, in blocks of 32 along the sum",
        "The stored scales run across the sum, so both sides may be rounded anew. Gradients are "
        "tiny, so a row of x must be scaled before it becomes f16",
        products.transposed,
    ),
    Tolerance(("outer_sum",), "As a sum", "Float32, in any order", products.outer_sum),
    Tolerance(
        ("span_attention",),
        "Two sums and an `exp`",
        "Float32 throughout",
        spans.attention,
    ),
    Tolerance(
        ("span_attention_gradient",),
        "The probabilities' errors, through three more sums",
        "Float32 throughout. The probabilities may come from a stored log-sum-exp",
        spans.gradient,
    ),
    Tolerance(
        ("delta_rule_gradient",),
        "Each token adds 12 + sqrt(key width) ULP of a column's length to the state and to its "
        "gradient. The decay's gradient has the errors of all earlier tokens of its sequence",
        "Float32 throughout. The decay's gradient may be a running sum of differences",
        delta_gradient.bound,
    ),
    Tolerance(
        ("cross_entropy",),
        "A sum, an `exp` and a `log`, and 2 ULP of the largest logit",
        "The slopes may come from the log-sum-exp",
        losses.cross_entropy,
    ),
    Tolerance(("im2col",), "Exact", "It only moves values", _steps(0)),
    Tolerance(
        ("col2im",), "As a sum", "Float32, over the windows that cover a place", windows.col2im
    ),
    Tolerance(
        ("pool",), "max: exact. mean: as a sum, and 5 ULP", "A sum and a division", windows.pool
    ),
    Tolerance(
        ("interpolate",),
        "As a sum of the weighted taps, and 4 ULP",
        "Float32, both sides at once or in turn. Weights are worked out in float64, and rounded",
        windows.interpolate,
    ),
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
    weights = {w.dtype for node in graph.nodes for w in node.inputs[node.op.matrices]}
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
