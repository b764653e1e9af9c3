"""The causal convolution and the delta net, over every way to cut a batch into runs."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ferrule.conformance.case import Family
from ferrule.conformance.recurrences import DECAYS, Convolution, DeltaNet, Recurrence, Run
from ferrule.conformance.sketch import LIMITS
from ferrule.conformance.trial import Trial

_LIVE, _SLOTS = 4, 8
"""The slots past the first `_LIVE` hold NaNs."""

_BATCHES: dict[int, dict[str, list[Run]]] = {
    1: {
        "in place": [Run(1, 9, 2, 2)],
        "first token": [Run(1, 0, 5, 5)],
        "empty": [],
        "to another slot": [Run(1, 1, 0, 7)],
    },
    16: {
        "ragged": [Run(1, 7, 3, 3), Run(1, 0, 4, 4), Run(2, 1, 0, 0), Run(9, 30, 1, 6)],
        "full": [Run(16, 0, 7, 7)],
        "empty": [],
        "snapshots": [
            *(Run(3, 4, 1, 1), Run(1, 7, 1, 7), Run(1, 8, 7, 5), Run(1, 9, 5, 4)),
            *(Run(1, 3, 0, 0), Run(1, 0, 6, 6), Run(2, 1, 6, 2)),
        ],
        "two from one state": [Run(2, 5, 1, 4), Run(3, 5, 1, 0)],
    },
    300: {
        "long": [Run(131, 3, 1, 1)],
        "empty": [],
        "ragged": [Run(65, 0, 4, 4), Run(1, 8, 0, 0), Run(64, 2, 2, 5), Run(33, 66, 5, 6)],
        "short": [Run(2, 1, 3, 3)],
    },
}


def _trial(rng: Generator, op: Recurrence, limit: int, batches: list[list[Run]]) -> Trial:
    graph, pool = op.graph(rng, limit), op.pool(rng, _SLOTS)
    pool[_LIVE:] = np.nan
    steps = [
        (graph, Run.inputs(runs) | op.tokens(rng, sum(run.length for run in runs)))
        for runs in batches
    ]
    return Trial(steps, {"pool": pool})


def causal_conv(rng: Generator, shape: tuple[int, int], limit: int) -> Trial:
    return _trial(rng, Convolution(*shape), limit, [*_BATCHES[limit].values()])


def delta_net(rng: Generator, shape: tuple[int, int, int], decay: str, limit: int) -> Trial:
    op = DeltaNet(*shape, decay, eps=1e-6 if limit == 1 else 1e-2)
    return _trial(rng, op, limit, [*_BATCHES[limit].values()])


def full_batch(rng: Generator, op: Recurrence) -> Trial:
    return _trial(rng, op, 300, [[Run(300, 0, 7, 7)], [Run(257, 5, 0, 0), Run(43, 1, 3, 3)]])


_CONVOLUTIONS = (1, 2), (67, 4), (256, 4), (33, 8), (1031, 3)
"""Channels and taps."""
_HEADS = (3, 7, 33), (1, 1, 1), (3, 32, 16), (2, 64, 64), (2, 128, 128), (1, 256, 256), (2, 80, 5)
"""Heads, key width and value width."""

FAMILIES = [
    Family(
        "op/causal_conv",
        causal_conv,
        {"shape": _CONVOLUTIONS, "limit": LIMITS},
        picks=[((67, 4), 300), ((256, 4), 16), ((33, 8), 16), ((1031, 3), 1), ((1, 2), 300)],
    ),
    Family(
        "op/causal_conv/full_batch", lambda rng: full_batch(rng, Convolution(35, 4)), {}, picks=[]
    ),
    Family(
        "op/delta_net",
        delta_net,
        {"shape": _HEADS, "decay": DECAYS, "limit": LIMITS},
        picks=[
            ((3, 7, 33), "usual", 300),
            ((3, 32, 16), "strong", 300),
            ((2, 64, 64), "usual", 300),
            ((2, 80, 5), "strong", 16),
            ((2, 128, 128), "usual", 16),
            ((2, 128, 128), "strong", 1),
            ((1, 256, 256), "usual", 1),
        ],
    ),
    Family("op/delta_net/full_batch", lambda rng: full_batch(rng, DeltaNet(2, 16, 16)), {}),
]
