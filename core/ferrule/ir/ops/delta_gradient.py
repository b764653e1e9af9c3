"""The backward pass of the gated delta rule, which keeps no token's state.

For each token and head, from S = 0 at a sequence's start, the rule is

    P = decay * S      r = v - k P      S = P + outer(k, strength * r)      y = q S

The gradient G of S obeys a recurrence that runs backward and does not involve S. So three passes,
each with one state, find everything:

    forward    r
    backward   G += outer(q, dy)      du = k G      dv = strength * du      dstrength = du . r
               dk = G (strength * r)      G = decay * (G - outer(k, dv))
    forward    dq = S dy      dk -= P dv      dlog = c      c += dv . v - dq . q

The last holds, from c = 0, because `dlog` is the inner product of P with its gradient, and those
two dot products are all that changes it from one token to the next.
"""

from __future__ import annotations

import numpy as np

from ferrule.ir.dtypes import I32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import equal, length_of, reduce_sum, where, zeros_like
from ferrule.ir.ops.loops import loop
from ferrule.ir.ops.movement import gather
from ferrule.ir.tensor import Tensor, TensorType, constant
from ferrule.ir.ways import Way


@op()
def delta_rule_gradient(
    dy: Tensor,
    rows: Tensor,
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
) -> tuple[TensorType, ...]:
    """The gradients of q, k, v, the logarithm of `decay`, and `strength`.

    Sequences lie end to end, and each starts where `positions` is 0, as the first token's must be.
    `rows` is 0, 1, 2 and so on. The shapes are those of `delta_net`.
    """
    require_floats(dy, q, k, v, decay, strength)
    require(len(q.shape) == len(v.shape) == 3, "q, k and v must be [tokens, heads, width]")
    require(k.shape == q.shape and dy.shape == v.shape, "q and k, or v and dy, differ in shape")
    require(decay.shape == strength.shape == q.shape[:2] == v.shape[:2], "the heads differ")
    require(rows.type == positions.type == TensorType(I32, q.shape[:1]), "needs i32 for each token")
    return q.type, k.type, v.type, decay.type, strength.type


@delta_rule_gradient.reference
def _(dy: Array, rows: Array, positions: Array, *inputs: Array) -> tuple[Array, ...]:
    """Plain backpropagation, with every state kept."""
    q, k, v, decay, strength = (x.astype(np.float64) for x in inputs)
    dq, dk, dv, dlog, dstrength = (np.zeros(x.shape) for x in inputs)
    state = later = blank = np.zeros((*q.shape[1:], v.shape[-1]))
    kept = []
    for t, position in enumerate(positions):
        decayed = state * decay[t, :, None, None] if position else blank
        missed = v[t] - np.einsum("hk,hkv->hv", k[t], decayed)
        state = decayed + np.einsum("hk,h,hv->hkv", k[t], strength[t], missed)
        dq[t] = np.einsum("hkv,hv->hk", state, dy[t])
        kept.append((decayed, missed))
    for t, (decayed, missed) in reversed([*enumerate(kept)]):
        dstate = later + np.einsum("hk,hv->hkv", q[t], dy[t])
        dchange = np.einsum("hk,hkv->hv", k[t], dstate)
        dv[t], dstrength[t] = strength[t, :, None] * dchange, (dchange * missed).sum(-1)
        dk[t] = np.einsum("hkv,h,hv->hk", dstate, strength[t], missed)
        dk[t] -= np.einsum("hkv,hv->hk", decayed, dv[t])
        ddecayed = dstate - np.einsum("hk,hv->hkv", k[t], dv[t])
        dlog[t] = (ddecayed * decayed).sum((1, 2))
        later = ddecayed * decay[t, :, None, None] if positions[t] else blank
    return dq, dk, dv, dlog, dstrength


@delta_rule_gradient.decomposition
def _(dy: Tensor, rows: Tensor, positions: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Keys are columns and values are rows, so that both broadcast against a state."""
    tokens, heads, limit = dy.shape[0], dy.type.bounds[1], dy.type.bounds[0]
    q, k, decay, strength = (
        x.reshape(tokens, heads, x.width if len(x.shape) > 2 else 1, 1)
        for x in (*inputs[:2], *inputs[3:])
    )
    v, dy = (x.reshape(tokens, heads, 1, x.width) for x in (inputs[2], dy))
    rows, goes_on = (x.reshape(tokens, 1, 1, 1) for x in (rows, positions))
    decay, count = where(goes_on, decay, constant(0.0)), length_of(rows)
    blank = constant(np.zeros((heads, q.type.bounds[2], 1))) + constant(np.zeros(v.width))

    def misses(t: Tensor, state: Tensor, r: Tensor, rows: Tensor, *each: Tensor) -> list[Tensor]:
        k, v, decay, strength = (gather(x, t) for x in each)
        state = state * decay
        missed = v - reduce_sum(k * state, axis=1)
        return [state + k * (strength * missed), where(equal(rows, t), missed, r)]

    def backward(step: Tensor, g: Tensor, du: Tensor, dk: Tensor, *rest: Tensor) -> list[Tensor]:
        count, rows, *each = rest
        own = equal(rows, t := count - 1 - step)
        dy, q, k, u, decay, strength = (gather(x, t) for x in each)
        g = g + q * dy
        dchange = reduce_sum(k * g, axis=1)
        earlier = decay * (g - k * (strength * dchange))
        return [earlier, where(own, dchange, du), where(own, reduce_sum(g * u), dk)]

    def forward(t: Tensor, state: Tensor, c: Tensor, *rest: Tensor) -> list[Tensor]:
        dq, dk, dlog, rows, *each = rest
        dy, dv, q, k, v, u, decay, goes_on = (gather(x, t) for x in each)
        decayed, own, c = state * decay, equal(rows, t), where(goes_on, c, constant(0.0))
        state = decayed + k * u
        dquery = reduce_sum(state * dy)
        change = reduce_sum(dv * v) - reduce_sum(dquery * q, axis=1)
        dk = where(own, dk - reduce_sum(decayed * dv), dk)
        return [state, c + change, where(own, dquery, dq), dk, where(own, c, dlog)]

    _, r = loop(misses, count, blank, v, rows, k, v, decay, strength, limit=limit)
    each = dy, q, k, (u := strength * r), decay, strength
    _, du, dk = loop(backward, count, blank, v, k, count, rows, *each, limit=limit)
    carried = blank, constant(np.zeros((heads, 1, 1))), q, dk, zeros_like(decay)
    given = dy, (dv := strength * du), q, k, v, u, decay, goes_on
    *_, dq, dk, dlog = loop(forward, count, *carried, rows, *given, limit=limit)
    results = dq, dk, dv, dlog, reduce_sum(du * r)
    return tuple(y.reshape(*x.shape) for x, y in zip(inputs, results, strict=True))


delta_rule_gradient.sharding(lambda *inputs: [Way((1, None, None, 1, 1, 1, 1, 1), 1)])
