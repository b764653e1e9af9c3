"""Composites for a mixture of experts: choosing them, and products with the chosen ones.

A token has a few slots, each with the id of an expert. The experts' matrices are one stack.
"""

from __future__ import annotations

from numbers import Integral, Real

import numpy as np

from ferrule.ir.dtypes import F32, I32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import (
    cast,
    equal,
    exp,
    less,
    maximum,
    reduce_max,
    reduce_sum,
    sigmoid,
    top_k,
    where,
)
from ferrule.ir.ops.loops import loop
from ferrule.ir.ops.movement import gather
from ferrule.ir.ops.products import flipped, matmul
from ferrule.ir.tensor import Dim, Tensor, TensorType, constant
from ferrule.ir.ways import Way

SCORINGS = ("softmax", "sigmoid")
LEAST_TOTAL = 2.0**-14


@op(rowwise=slice(1))
def route(
    logits: Tensor,
    *bias: Tensor,
    k: int,
    scoring: str = "softmax",
    normalize: bool = True,
    scale: float = 1.0,
) -> tuple[TensorType, TensorType]:
    """The ids of each token's `k` best experts, as `top_k` orders them, and their weights.

    The best have the largest logits or, with a bias, the largest sums of score and bias. A weight
    is a score times `scale`. To `normalize` is to divide by max(the k scores' sum, 2^-14).
    """
    require_floats(logits, *bias)
    require(len(logits.shape) == 2, "the logits must be [tokens, experts]")
    require([x.shape for x in bias] in ([], [(logits.width,)]), "a bias must be [experts]")
    require(isinstance(k, Integral) and 1 <= k <= logits.width, f"k={k} is out of range")
    require(scoring in SCORINGS, f"the scoring must be one of {', '.join(SCORINGS)}")
    require(isinstance(scale, Real), "the scale must be a number")
    shape = logits.shape[0], k
    return TensorType(I32, shape), TensorType(F32, shape)


@route.reference
def _(
    logits: Array, *bias: Array, k: int, scoring: str, normalize: bool, scale: float
) -> tuple[Array, Array]:
    if scoring == "softmax":
        scores = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    else:
        scores = 1 / (1 + np.exp(-logits.astype(np.float64)))
    ids = np.argsort(-(scores + bias[0] if bias else logits), axis=-1, kind="stable")[:, :k]
    weights = np.take_along_axis(scores, ids, -1)
    if normalize:
        weights /= np.maximum(weights.sum(-1, keepdims=True), LEAST_TOTAL)
    return ids, weights * scale


@route.decomposition
def _(
    logits: Tensor, *bias: Tensor, k: int, scoring: str, normalize: bool, scale: float
) -> tuple[Tensor, Tensor]:
    scores = _scores(logits, scoring)
    ids = top_k(scores + bias[0] if bias else logits, k=k)
    _, weights = _chosen(scores, ids)
    if normalize:
        weights = weights / maximum(reduce_sum(weights), constant(LEAST_TOTAL))
    return ids, weights * scale


@route.gradient
def _(
    dy: Tensor,
    y: tuple[Tensor, Tensor],
    logits: Tensor,
    *bias: Tensor,
    k: int,
    scoring: str,
    normalize: bool,
    scale: float,
) -> tuple[Tensor | None, ...]:
    """Through the weights. The choice itself has none."""
    scores, dy = _scores(logits, scoring), dy * scale
    chosen, weights = _chosen(scores, y[0])
    if normalize:
        least, total = constant(LEAST_TOTAL), reduce_sum(weights)
        shared = where(less(total, least), constant(0.0), reduce_sum(dy * weights) / total)
        dy = (dy - shared) / maximum(total, least)
    spread = where(chosen, dy.reshape(*dy.shape, 1), constant(0.0))
    scaled = reduce_sum(spread, axis=1).reshape(*logits.shape) * scores
    lost = reduce_sum(scaled) if scoring == "softmax" else scaled
    return scaled - lost * scores, *[None] * len(bias)


def _scores(logits: Tensor, scoring: str) -> Tensor:
    if scoring == "sigmoid":
        return sigmoid(logits)
    scores = exp(logits - reduce_max(logits))
    return scores / reduce_sum(scores)


def _chosen(scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The ids as one-hot rows, and their scores."""
    chosen = equal(ids.reshape(*ids.shape, 1), constant(np.arange(scores.width)))
    spread = where(chosen, scores.reshape(scores.shape[0], 1, scores.width), constant(0.0))
    return chosen, reduce_sum(spread).reshape(*ids.shape)


def _require_stack(x: Tensor, ids: Tensor, w: Tensor) -> None:
    require_floats(x)
    require(ids.dtype is I32 and len(ids.shape) == 2, "the ids must be i32[tokens, slots]")
    stacked = w.dtype is not I32 and len(w.shape) == 3 and not isinstance(w.shape[0], Dim)
    require(stacked, "w must be [experts, rows, columns]")


def _products(x: Tensor, ids: Tensor, w: Tensor) -> Tensor:
    """x[tokens, slots or 1, columns] by each slot's expert. A lone token decodes only its own
    experts. More take every expert in turn, so that memory does not grow with the batch."""
    (tokens, slots), rows = ids.shape, w.type.bounds[1]
    if ids.type.bounds[0] == 1:
        own = gather(w, ids)
        if x.shape[1] == 1:
            own = own.reshape(tokens, ids.width * rows, x.width)
        else:
            x = x.reshape(tokens, slots, 1, x.width)
        return matmul(x, own).reshape(tokens, slots, rows)
    return _in_turn(x, ids, w, transposed=False)


def _in_turn(x: Tensor, ids: Tensor, w: Tensor, *, transposed: bool) -> Tensor:
    experts, rows, columns = w.type.bounds

    def step(expert: Tensor, y: Tensor, x: Tensor, ids: Tensor, w: Tensor) -> list[Tensor]:
        own = gather(w, expert)
        return [where(equal(ids, expert), matmul(x, flipped(own) if transposed else own), y)]

    ids = ids.reshape(*ids.shape, 1)
    zeros = cast(ids * 0, dtype=F32) + constant(np.zeros(columns if transposed else rows))
    return loop(step, constant(experts), zeros, x, ids, w, limit=experts)[0]


@op(matrices=slice(2, 3), rowwise=slice(2))
def expert_matmul(x: Tensor, ids: Tensor, w: Tensor) -> TensorType:
    """y[t, s] is x[t] times the transpose of w[ids[t, s]], as `matmul` has it.

    An id must be in range, and may repeat.
    """
    _require_stack(x, ids, w)
    require(x.shape == (ids.shape[0], w.width), "x must be [tokens, columns]")
    return TensorType(F32, (*ids.shape, w.shape[1]))


@expert_matmul.reference
def _(x: Array, ids: Array, w: Array) -> Array:
    return _by_expert(np.broadcast_to(x[:, None], (*ids.shape, x.shape[-1])), ids, w)


@expert_matmul.decomposition
def _(x: Tensor, ids: Tensor, w: Tensor) -> Tensor:
    return _products(x.reshape(x.shape[0], 1, x.width), ids, w)


@expert_matmul.gradient
def _(dy: Tensor, y: Tensor, x: Tensor, ids: Tensor, w: Tensor) -> tuple[Tensor, None, None]:
    return reduce_sum(expert_transposed(dy, ids, w), axis=1).reshape(*x.shape), None, None


expert_matmul.sharding(lambda *inputs: [Way((None, None, 1), 2)])


@op(matrices=slice(3, 4), rowwise=slice(3))
def expert_sum(x: Tensor, ids: Tensor, weights: Tensor, w: Tensor) -> TensorType:
    """y[t] is the sum over the slots s of weights[t, s] * (x[t, s] times w[ids[t, s]])."""
    _require_stack(x, ids, w)
    require(x.shape == (*ids.shape, w.width), "x must be [tokens, slots, columns]")
    require(weights.type == TensorType(F32, ids.shape), "needs one weight for each id")
    return TensorType(F32, (ids.shape[0], w.shape[1]))


@expert_sum.reference
def _(x: Array, ids: Array, weights: Array, w: Array) -> Array:
    return np.asarray((_by_expert(x, ids, w) * weights[..., None]).sum(1))


@expert_sum.decomposition
def _(x: Tensor, ids: Tensor, weights: Tensor, w: Tensor) -> Tensor:
    weighted = _products(x, ids, w) * weights.reshape(*ids.shape, 1)
    return reduce_sum(weighted, axis=1).reshape(ids.shape[0], w.shape[1])


@expert_sum.gradient
def _(
    dy: Tensor, y: Tensor, x: Tensor, ids: Tensor, weights: Tensor, w: Tensor
) -> tuple[Tensor, None, Tensor, None]:
    each = expert_transposed(dy.reshape(dy.shape[0], 1, dy.width), ids, w)
    dweights = reduce_sum(each * x).reshape(*ids.shape)
    return each * weights.reshape(*ids.shape, 1), None, dweights, None


expert_sum.sharding(lambda *inputs: [Way((None, None, None, 1), 1), Way((2, None, None, 2), None)])


@op(matrices=slice(2, 3), rowwise=slice(2))
def expert_transposed(x: Tensor, ids: Tensor, w: Tensor) -> TensorType:
    """y[t, s] is x[t, s] times w[ids[t, s]] itself, as `matmul_transposed` has it. If `x` has one
    slot, all of a token's slots share it."""
    _require_stack(x, ids, w)
    shapes = [(ids.shape[0], slots, w.shape[1]) for slots in (1, ids.width)]
    require(x.shape in shapes, "x must be [tokens, slots or 1, rows]")
    return TensorType(F32, (*ids.shape, w.width))


@expert_transposed.reference
def _(x: Array, ids: Array, w: Array) -> Array:
    return _by_expert(np.broadcast_to(x, (*ids.shape, x.shape[-1])), ids, w.swapaxes(1, 2))


expert_transposed.decomposition(lambda *inputs: _in_turn(*inputs, transposed=True))
expert_transposed.sharding(lambda *inputs: [Way((None, None, 2), 2), Way((2, None, 1), None)])


def _by_expert(x: Array, ids: Array, w: Array) -> Array:
    y = np.empty((*ids.shape, w.shape[1]))
    for expert in np.unique(ids):
        y[ids == expert] = x[ids == expert].astype(np.float64) @ w[expert].T
    return y
