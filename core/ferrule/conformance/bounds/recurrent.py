"""Bounds for the ops that carry a state. They follow the runs as the references do."""

from __future__ import annotations

import numpy as np

from ferrule.conformance.bounds.floats import TINY, ULP, Use, norming, summing
from ferrule.conformance.bounds.gates import gate_of_estimates
from ferrule.ir import Array
from ferrule.ir.ops.recurrent import in_order

CHUNK = 64
"""The most tokens over which a chunked delta net may add up the logarithms of its decays."""


def causal_conv(use: Use) -> Array:
    if use.index == 0:  # A state is a copy of inputs.
        return np.zeros(())
    pool, *batch, x, w = use.arguments

    def advance(state: Array, token: int) -> tuple[Array, Array]:
        seen = np.vstack([state, x[token]])
        terms = seen * w.T
        mixed = terms.sum(0), summing(len(terms)) * np.abs(terms).sum(0)
        return seen[1:], gate_of_estimates(mixed, (np.ones(()), np.zeros(())))

    return in_order(advance, pool, np.empty(x.shape), *batch)[1]


def delta_net(use: Use) -> Array:
    """A step multiplies each column of a state by the decay and by I - strength * outer(k, k),
    which lengthens no vector. So the length of a column's error decays too, and each step adds its
    own roundings. That length is carried as one more row of the state."""
    pool, *batch, _, k, v, alpha, beta, rate, bias = use.arguments
    width, step = k.shape[-1], alpha + bias
    k = k / np.sqrt((k * k).sum(-1, keepdims=True) + use.node.attrs["eps"])
    exponent, strength = rate * np.logaddexp(0, step), 1 / (1 + np.exp(-beta))
    # The softplus is off as a `log` is, by an absolute amount, and then comes an `exp`.
    decaying = (4 + np.abs(rate) * (8 + 2 * np.abs(step)) + 3 * np.abs(exponent)) * ULP
    totals = np.abs(exponent).cumsum(0)
    totals[CHUNK:] = totals[CHUNK:] - totals[:-CHUNK]
    decaying += 2 * ULP * totals
    # The unit key is used twice, with a dot product, a sigmoid, and four roundings between.
    updating = 2 * norming(width) + summing(width) + (14 + 2 * np.abs(beta)) * ULP
    reading = norming(width) + summing(width) + 2 * ULP

    def advance(carried: Array, t: int) -> tuple[Array, Array]:
        carried = carried * np.exp(exponent[t])[:, None, None]
        state, error = carried[:, :-1], carried[:, -1]
        length = np.linalg.norm(state, axis=1)
        error += decaying[t, :, None] * length + 4 * TINY * width
        error += updating[t, :, None] * (length + strength[t, :, None] * np.abs(v[t]))
        change = strength[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += k[t, :, :, None] * change[:, None]
        return carried, (error + reading * np.linalg.norm(state, axis=1)) * width**-0.5

    exact = np.pad(pool, ((0, 0), (0, 0), (0, 1), (0, 0)))
    carried, allowed = in_order(advance, exact, np.empty(v.shape), *batch)
    return allowed if use.index else carried[:, :, -1:]
