"""Ends a step in each row's best few logits, so that a device need not send them all back."""

from __future__ import annotations

import numpy as np

from ferrule import ir
from ferrule.ir import I32, Array, Tensor

CANDIDATES = 128
"""Room for a `top_k` of 64 after 64 recent tokens are penalized. Each further count would be
another set of plans."""


def select(logits: Tensor) -> dict[str, Tensor]:
    """The "ids" and "logits" of each row's candidates, best first; of equals, the earliest."""
    infinity = ir.constant(np.array([np.inf]))
    # `top_k` would hide a NaN at the end. As infinity it comes first, and the sampler refuses it.
    logits = ir.where(ir.less(logits, infinity), logits, infinity)
    ids = ir.top_k(logits, k=CANDIDATES)
    return {"ids": ids, "logits": _along_rows(logits, ids)}


def selection_inputs(rows: int, limit: int) -> dict[str, Array]:
    """What `select` reads, in a step with `rows` rows of a plan for up to `limit`."""
    return {"diagonal": np.eye(rows, limit, dtype=np.int32)} if limit > 1 else {}


def _along_rows(x: Tensor, ids: Tensor) -> Tensor:
    """`x[row, ids[row]]`. A gather takes the same columns from every row, so it takes the ids of
    all the rows, and each row then keeps its own. A sum lists them with no run-time length."""
    rows, (limit, count) = ids.shape[0], ids.type.bounds
    if limit == 1:
        return ir.reshape(ir.gather(x, ir.reduce_sum(ids, axis=0), axis=1), shape=ids.shape)
    own = ir.reshape(ir.input("diagonal", [rows, limit], I32), shape=(rows, limit, 1))
    zero, lowest = ir.constant(np.array([0])), ir.constant(np.array([-np.inf]))
    apart = ir.where(own, ir.reshape(ids, shape=(rows, 1, count)), zero)
    every = ir.reshape(ir.reduce_sum(apart, axis=0), shape=(limit, count))
    kept = ir.where(own, ir.gather(x, every, axis=1), lowest)
    return ir.reshape(ir.reduce_max(kept, axis=1), shape=ids.shape)
