"""The bound for the gradient of the delta rule, with keys and queries no longer than 1, and decays
and strengths from 0 to 1.

No step lengthens a column of the state S or of its gradient G. So the length of a column's error
decays with it, and each token adds its own roundings. Different columns round independently.
"""

from __future__ import annotations

import itertools

import numpy as np

from ferrule.conformance.bounds.floats import TINY, ULP, Use, scattered, summing
from ferrule.ir import Array


def _through(matrix: Array, of_columns: Array, row: Array, of_row: Array) -> Array:
    """The error of each head's `matrix` times its `row`."""
    sizes, own = np.abs(matrix), of_row + summing(row.shape[-1]) * np.abs(row)
    inherited = scattered(of_columns[:, None], np.abs(row)[:, None])
    return np.asarray((inherited + scattered(own[:, None], sizes))[:, 0])


def bound(use: Use) -> Array:
    dy, _, positions, q, k, v, decay, strength = use.arguments
    decay, strength = (decay * (positions != 0)[:, None])[..., None], strength[..., None]
    step, exact = summing(k.shape[-1]) + 8 * ULP, np.zeros(v.shape[1:])
    dq, dk, dv, dlog, dstrength = allowed = [np.zeros(x.shape) for x in use.arguments[3:]]
    blank, kept = np.zeros((*k.shape[1:], v.shape[-1])), []

    state, of_state = blank, exact
    for t in range(len(k)):
        decayed, of_decayed = state * decay[t, :, None], of_state * decay[t] + TINY
        missed = v[t] - np.einsum("hk,hkv->hv", k[t], decayed)
        of_state = of_decayed + step * (np.linalg.norm(decayed, axis=1) + np.abs(v[t]))
        state = decayed + k[t, :, :, None] * (strength[t] * missed)[:, None]
        dq[t] = _through(state, of_state, dy[t], exact)
        kept.append((decayed, missed, of_state, np.linalg.norm(state, axis=1)))

    later, of_later, changes = blank, exact, np.zeros(dlog.shape)
    for t, (decayed, missed, of_state, length) in reversed([*enumerate(kept)]):
        dstate = later + q[t, :, :, None] * dy[t, :, None]
        of_dstate = of_later + step * (np.linalg.norm(later, axis=1) + np.abs(dy[t])) + TINY
        dchange = np.einsum("hk,hkv->hv", k[t], dstate)
        dvalue, dv[t] = strength[t] * dchange, strength[t] * of_dstate
        dstrength[t] = _through(dchange[:, None], of_dstate, missed, of_state)[:, 0]
        dk[t] = _through(dstate, of_dstate, missed, of_state) * strength[t]
        dk[t] += _through(decayed, of_state, dvalue, dv[t])
        changes[t] = _through(dvalue[:, None], dv[t], v[t], exact)[:, 0]
        changes[t] += _through(length[:, None], of_state + step * length, dy[t], exact)[:, 0]
        ddecayed = dstate - k[t, :, :, None] * dvalue[:, None]
        # If it is summed directly, and not from its changes.
        lengths = np.linalg.norm(ddecayed, axis=1), np.linalg.norm(decayed, axis=1)
        dlog[t] = _through(lengths[0][:, None], of_dstate, lengths[1], of_state)[:, 0]
        later, of_later = ddecayed * decay[t, :, None], of_dstate * decay[t]

    for start, end in itertools.pairwise([*np.flatnonzero(positions == 0), len(k)]):
        earlier = np.tri(end - start, k=-1)
        dlog[start:end] += scattered(changes[start:end].T, earlier).T
    return allowed[use.index]
