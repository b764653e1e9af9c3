"""Makes one vector of a text's tokens, in the way that its model was trained for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir import Array

Pooling = Callable[[Array], Array]
"""Its result may stand in for its rows ahead of later ones. Only the direction counts."""

_MEAN, _FIRST, _LAST = 1, 2, 3
_POOLINGS: dict[int, Pooling] = {
    _MEAN: lambda rows: rows.sum(0, dtype=np.float64),
    _FIRST: lambda rows: rows[0].copy(),
    _LAST: lambda rows: rows[-1].copy(),
}


def pooling(metadata: Mapping[str, Any], causal: bool) -> Pooling:
    """Where a file names none, a model that does not look ahead has its last token, which alone
    sees the whole text."""
    key = f"{metadata['general.architecture']}.pooling_type"
    kind = metadata.get(key) or (_LAST if causal else _MEAN)
    if type(kind) is not int or kind not in _POOLINGS:
        raise ModelError(
            f"This model's {key} is {kind!r:.40}, and embed() needs 1 (the mean), 2 (the first "
            "token) or 3 (the last)."
        )
    return _POOLINGS[kind]


def unit(vector: Array) -> Array:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12), np.float32)
