"""The bounds for the ops over grids."""

from __future__ import annotations

import math

import numpy as np

from ferrule.conformance.bounds.floats import ULP, Use, meaning, summing
from ferrule.ir import Array
from ferrule.ir.ops.resampling import Taps, resampled, side_taps


def _of_magnitudes(use: Use) -> Array:
    return meaning(use.node.op.name, np.abs(use.arguments[0]), **use.node.attrs)


def col2im(use: Use) -> Array:
    sides = zip(use.node.attrs["kernel"], use.node.attrs["stride"], strict=True)
    return summing(math.prod(-(-taps // stride) for taps, stride in sides)) * _of_magnitudes(use)


def pool(use: Use) -> Array:
    if use.node.attrs["mode"] == "max":
        return np.zeros(use.result.shape)
    return (summing(math.prod(use.node.attrs["kernel"])) + 5 * ULP) * _of_magnitudes(use)


def interpolate(use: Use) -> Array:
    (x,) = use.arguments
    sides = side_taps(x.shape, **use.node.attrs)
    terms = math.prod(side.places.shape[1] for side in sides)
    magnitudes = resampled(np.abs(x), [Taps(side.places, np.abs(side.weights)) for side in sides])
    return (summing(terms) + 4 * ULP) * magnitudes
