"""How likely the model finds a token, before any bias, grammar or sampling option."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.ir import Array


@dataclass(frozen=True)
class Logprob:
    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens in its place, the best first."""


def logprob(logits: Array, token: int, top: int) -> Logprob:
    peak = logits.max()
    total = float(peak + np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    best: list[int] = []
    if top := min(top, len(logits)):
        (reaching,) = (logits >= np.partition(logits, -top)[-top]).nonzero()
        best = reaching[np.argsort(-logits[reaching], kind="stable")[:top]].tolist()
    return Logprob(token, float(logits[token]) - total, {t: float(logits[t]) - total for t in best})
