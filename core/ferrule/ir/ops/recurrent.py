"""Composites that carry a state from token to token: a causal convolution and the delta net.

A pool has one state in each slot. A batch is cut into runs of one or more consecutive tokens of a
sequence, and `runs` gives each token's: 0, 0, 1, 2, 2. Run r starts from the state in slot
`sources[r]`, or from zeros if its first position is 0, and leaves its state in slot `targets[r]`.

Targets do not repeat, and no run's source is another's target, with one exception: a run may go
on from the target of the run just before it. A run for each token so leaves a snapshot after each.

The gradients are for training, where each run is a whole sequence and starts at position 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np

from ferrule.ir.dtypes import F32, I32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import (
    cast,
    equal,
    exp,
    less,
    log,
    maximum,
    reduce_max,
    reduce_sum,
    sigmoid,
    sqrt,
    where,
)
from ferrule.ir.ops.delta_gradient import delta_rule_gradient
from ferrule.ir.ops.loops import loop
from ferrule.ir.ops.movement import concat, gather, narrow, scatter, transpose
from ferrule.ir.tensor import Tensor, TensorType, constant
from ferrule.ir.ways import Way

MAX_TAPS = 8
MAX_STATE_WIDTH = 256

_RUNS_WHOLE = (None,) * 4


def _require_runs(pool: Tensor, x: Tensor, *batch: Tensor) -> None:
    runs, positions, sources, targets = batch
    require_floats(pool, x)
    per_token = TensorType(I32, x.shape[:1])
    require(
        runs.type == positions.type == per_token, "needs an i32 run and position for each token"
    )
    listed = sources.dtype is I32 and len(sources.shape) == 1 and targets.type == sources.type
    require(listed, "needs an i32 source and target for each run")


def in_order(
    advance: Callable[[Array, int], tuple[Array, Array]], pool: Array, y: Array, *batch: Array
) -> tuple[Array, Array]:
    """`advance(state, token)` gives the next state and the token's row of `y`."""
    runs, positions, sources, targets = batch
    pool = pool.copy()
    for run, (source, target) in enumerate(zip(sources, targets, strict=True)):
        tokens = np.flatnonzero(runs == run).tolist()
        state = (
            pool[source].astype(np.float64) if positions[tokens[0]] else np.zeros(pool.shape[1:])
        )
        for token in tokens:
            state, y[token] = advance(state, token)
        pool[target] = state
    return pool, y


def _unrolled(
    advance: Callable[..., tuple[Tensor, Tensor]],
    pool: Tensor,
    y: Tensor,
    batch: Sequence[Tensor],
    each: Sequence[Tensor],
    fixed: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """A loop over the runs, around one over a run's tokens. `advance(state, *rows, *fixed)` gets
    the token's rows of `each`. `y` gives only the output's type."""
    runs, _, sources, targets = batch
    count, slot_shape = sources.shape[0], pool.type.bounds[1:]

    def spread(flags: Tensor, over: Tensor) -> Tensor:
        return flags.reshape(flags.shape[0], *[1] * (len(over.shape) - 1))

    def one_token(step: Tensor, state: Tensor, y: Tensor, *rest: Tensor) -> list[Tensor]:
        first, steps, *given = rest
        rows = [gather(x, first + step) for x in given[: len(each)]]
        state, row = advance(state, *rows, *given[len(each) :])
        return [state, where(spread(equal(steps, step), y), row, y)]

    def one_run(
        run: Tensor, last: Tensor, finals: Tensor, y: Tensor, *rest: Tensor
    ) -> list[Tensor]:
        pool, runs, positions, sources, targets, *given = rest
        own, first = equal(runs, run), reduce_sum(less(runs, run)).reshape()
        source, start = gather(sources, run), gather(positions, first)
        before = gather(targets, maximum(run - 1, constant(0)))
        state = where(equal(source, before) * run, last, gather(pool, source))
        state = where(start, state, constant(0.0))
        steps = where(own, positions - start, constant(-1))
        operands = state, y, first, steps, *given
        state, y = loop(one_token, reduce_sum(own), *operands, limit=runs.type.bounds[0])
        ended = spread(equal(targets, gather(targets, run)), finals)
        return [state, where(ended, state, finals), y]

    blank = constant(np.zeros(slot_shape[-1])) + constant(np.zeros((*slot_shape[:-1], 1)))
    finals = spread(cast(targets * 0, dtype=F32), pool) + blank
    operands = blank, finals, y, pool, *batch, *each, *fixed
    _, finals, y = loop(one_run, reduce_max(runs) + 1, *operands, limit=sources.type.bounds[0])
    rows = np.arange(np.prod(slot_shape[:-1])).reshape(slot_shape[:-1])
    indices = targets.reshape(count, *[1] * rows.ndim) * rows.size + constant(rows)
    return scatter(pool, indices, finals), y


@op(updates=True)
def causal_conv(
    pool: Tensor,
    runs: Tensor,
    positions: Tensor,
    sources: Tensor,
    targets: Tensor,
    x: Tensor,
    w: Tensor,
) -> tuple[TensorType, TensorType]:
    """The SiLU of each channel of x[tokens, channels], convolved with its row of w[channels, taps].

    The last tap takes the token itself. A state is the inputs before it: [taps - 1, channels],
    oldest first. Gives the pool's next version, and the result.
    """
    require(len(x.shape) == 2, "x must be [tokens, channels]")
    _require_runs(pool, x, runs, positions, sources, targets)
    require_floats(w)
    require(len(w.shape) == 2 and w.shape[0] == x.width, "w must be [channels, taps]")
    require(2 <= w.width <= MAX_TAPS, f"there must be 2 to {MAX_TAPS} taps")
    require(
        pool.shape[1:] == (w.width - 1, x.width), "the pool must be [slots, taps - 1, channels]"
    )
    return pool.type, x.type


@causal_conv.reference
def _(pool: Array, *rest: Array) -> tuple[Array, Array]:
    *batch, x, w = rest

    def advance(state: Array, token: int) -> tuple[Array, Array]:
        seen = np.vstack([state, x[token]])
        mixed = (seen * w.T).sum(0)
        return seen[1:], mixed / (1 + np.exp(-mixed))

    return in_order(advance, pool, np.empty(x.shape), *batch)


@causal_conv.decomposition
def _(pool: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    *batch, x, w = rest

    def advance(state: Tensor, row: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        seen = concat(state, row.reshape(1, x.width), axis=0)
        mixed = reduce_sum(seen * taps, axis=0)
        return narrow(seen, start=1, stop=w.width, axis=0), mixed / (1 + exp(-mixed))

    return _unrolled(advance, pool, x, batch, [x], [transpose(w, axes=(1, 0))])


@causal_conv.gradient
def _(dy: Tensor, y: object, pool: Tensor, *rest: Tensor) -> tuple[Tensor | None, ...]:
    runs, positions, sources, _, x, w = rest
    rows, zero = _rows(runs, positions, sources), constant(0.0)
    taps = [narrow(w, start=at, stop=at + 1).reshape(x.width) for at in reversed(range(w.width))]

    def shifted(values: Tensor, by: int, present: Tensor) -> Tensor:
        return where(present.reshape(x.shape[0], 1), gather(values, rows + present * by), zero)

    mixed = x * taps[0]
    for age in range(1, w.width):
        mixed += shifted(x, -age, less(constant(age - 1), positions)) * taps[age]
    s = sigmoid(mixed)
    dmixed = dy * s * (1 + mixed * (1 - s))
    dx = dmixed * taps[0]
    for age in range(1, w.width):
        inside = less(rows + (age - 1), reduce_max(rows))
        later = inside * less(constant(age - 1), gather(positions, rows + inside * age))
        dx += shifted(dmixed, age, later) * taps[age]
    return None, *_RUNS_WHOLE, dx, None


def _rows(runs: Tensor, positions: Tensor, sources: Tensor) -> Tensor:
    """0, 1, 2 and so on."""
    every = constant(np.arange(sources.type.bounds[0]))
    starts = reduce_sum(less(runs.reshape(runs.shape[0], 1), every), axis=0).reshape(every.width)
    return gather(starts, runs) + positions


causal_conv.sharding(lambda *inputs: [Way((2, *_RUNS_WHOLE, 1, 0), 1)])


@op(updates=True)
def delta_net(
    pool: Tensor,
    runs: Tensor,
    positions: Tensor,
    sources: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor,
    beta: Tensor,
    rate: Tensor,
    bias: Tensor,
    *,
    eps: float,
) -> tuple[TensorType, TensorType]:
    """The gated delta rule. Gives the pool's next version, and y[tokens, heads, value width].

    q, k and v are [tokens, heads, width], `alpha` and `beta` are [tokens, heads], and `rate` and
    `bias` are [heads]. A head's state S is [key width, value width]. For each token and head:

        q, k = q / sqrt(q.q + eps) / sqrt(key width), k / sqrt(k.k + eps)
        S = S * exp(rate * softplus(alpha + bias))
        S = S + outer(k, sigmoid(beta) * (v - k S))
        y = q S
    """
    require(len(q.shape) == len(v.shape) == 3, "q, k and v must be [tokens, heads, width]")
    _require_runs(pool, q, runs, positions, sources, targets)
    require_floats(k, v, alpha, beta, rate, bias)
    require(k.shape == q.shape and v.shape[:2] == q.shape[:2], "q, k and v differ in shape")
    require(alpha.shape == beta.shape == q.shape[:2], "alpha and beta must be [tokens, heads]")
    require(rate.shape == bias.shape == q.shape[1:2], "the rate and the bias must be [heads]")
    wanted = q.shape[1], q.width, v.width
    require(pool.shape[1:] == wanted, "the pool must be [slots, heads, key width, value width]")
    require(
        max(q.width, v.width) <= MAX_STATE_WIDTH, f"a head may be at most {MAX_STATE_WIDTH} wide"
    )
    require(isinstance(eps, Real), "eps must be a number")
    return pool.type, v.type


@delta_net.reference
def _(pool: Array, *rest: Array, eps: float) -> tuple[Array, Array]:
    q, k, v, alpha, beta, rate, bias = (x.astype(np.float64) for x in rest[4:])
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + eps) for x in (q, k))
    decay, strength = np.exp(rate * np.logaddexp(0, alpha + bias)), 1 / (1 + np.exp(-beta))

    def advance(state: Array, t: int) -> tuple[Array, Array]:
        state = state * decay[t, :, None, None]
        change = strength[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += k[t, :, :, None] * change[:, None]
        return state, np.einsum("hk,hkv->hv", q[t], state) * q.shape[-1] ** -0.5

    return in_order(advance, pool, np.empty(v.shape), *rest[:4])


@delta_net.decomposition
def _(pool: Tensor, *rest: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    *batch, q, k, v, alpha, beta, rate, bias = rest
    tokens, heads, _ = v.shape

    def advance(state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, decay, strength = rows
        state = state * decay
        state = state + k * (strength * (v - reduce_sum(k * state, axis=1)))
        return state, reduce_sum(q * state, axis=1).reshape(heads, v.width)

    q, k = ((x / _length(x, eps)).reshape(*x.shape, 1) for x in (q, k))
    gates = (x.reshape(tokens, heads, 1, 1) for x in (_decay(alpha + bias, rate), sigmoid(beta)))
    each = q * q.type.bounds[2] ** -0.5, k, v.reshape(tokens, heads, 1, v.width), *gates
    return _unrolled(advance, pool, v, batch, each)


@delta_net.gradient
def _(dy: Tensor, y: object, pool: Tensor, *rest: Tensor, eps: float) -> tuple[Tensor | None, ...]:
    runs, positions, sources, _, q, k, v, alpha, beta, rate, bias = rest
    lengths, strength, step = (_length(q, eps), _length(k, eps)), sigmoid(beta), alpha + bias
    units = q / lengths[0], k / lengths[1]
    batch = dy * q.width**-0.5, _rows(runs, positions, sources), positions
    inputs = *batch, *units, v, _decay(step, rate), strength
    *dunits, dv, dlog, dstrength = delta_rule_gradient.apply(inputs, {})
    dq, dk = (
        (d - unit * reduce_sum(d * unit)) / length
        for d, unit, length in zip(dunits, units, lengths, strict=True)
    )
    dstep, dbeta = dlog * rate * sigmoid(step), dstrength * strength * (1 - strength)
    return None, *_RUNS_WHOLE, dq, dk, dv, dstep, dbeta, dlog * _softplus(step), dstep


def _length(x: Tensor, eps: float) -> Tensor:
    return sqrt(reduce_sum(x * x) + eps)


def _softplus(x: Tensor) -> Tensor:
    return maximum(x, constant(0.0)) + log(1 + exp(-maximum(x, -x)))


def _decay(step: Tensor, rate: Tensor) -> Tensor:
    return exp(rate * _softplus(step))


delta_net.sharding(lambda *inputs, **attrs: [Way((1, *_RUNS_WHOLE, 1, 1, 1, 1, 1, 0, 0), 1)])
