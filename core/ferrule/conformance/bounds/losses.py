"""The bound for the loss of a language model."""

from __future__ import annotations

import numpy as np

from ferrule.conformance.bounds.floats import ULP, Use, summing
from ferrule.ir import Array


def cross_entropy(use: Use) -> Array:
    logits, _ = use.arguments
    total = np.logaddexp.reduce(logits, axis=1, keepdims=True)
    shares, drift = np.exp(logits - total), (6 + 3 * (total - logits)) * ULP
    # The relative error of the sum is the absolute error of its logarithm.
    of_total = (shares * drift).sum(1, keepdims=True) + summing(logits.shape[1])
    peak = logits.max(1, keepdims=True)
    of_total += (4 * np.maximum(total - peak, 1) + 2 * np.abs(peak)) * ULP
    allowed = of_total[:, 0] if use.index else shares * (drift + of_total)
    return np.asarray(allowed + 2 * ULP * np.abs(use.result))
