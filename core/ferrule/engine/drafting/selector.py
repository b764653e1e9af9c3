"""DFlash2's selector. It runs on the host, where a draft reads only a few rows of its codebooks."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Array, Weight
from ferrule.models.dflash2 import DFlash2


def rescored(
    head: DFlash2, before: int, gate: Array, logits: Array, ids: Array | None
) -> tuple[Array, Array]:
    """The scores and the ids of a row's best few tokens, as successors of the token `before`."""
    count = min(head.top_k, len(logits))
    best = np.argpartition(logits, -count)[-count:]
    tokens = best if ids is None else ids[best]
    (predecessor,) = _rows(head.predecessors, np.array([before]))
    with np.errstate(all="ignore"):  # A score that is not finite ends the draft.
        return logits[best] + (_rows(head.successors, tokens) * (predecessor * gate)).sum(1), tokens


def _rows(codebook: Weight, tokens: Array) -> Array:
    stored = codebook.data.reshape(codebook.shape[0], -1)[tokens]
    return codebook.dtype.decode(stored, (len(tokens), codebook.shape[1]))
