"""Resizing of x[batch, height, width, channels], as torch's `interpolate` does it.

Along each side, a result is a weighted sum of a few neighbours. Their weights depend only on the
sizes, so `side_taps` works them out once, in float64, and a kernel needs to know no filter.
"""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np

from ferrule.ir.dtypes import F32, Array
from ferrule.ir.op import op, require
from ferrule.ir.ops.arithmetic import reduce_sum
from ferrule.ir.ops.movement import gather
from ferrule.ir.ops.windows import Pair, by_image_or_channel, require_grid, require_pairs
from ferrule.ir.tensor import Tensor, TensorType, constant


@op(rowwise=slice(1))
def interpolate(
    x: Tensor,
    *,
    size: Pair,
    mode: Literal["bilinear", "bicubic"] = "bilinear",
    align_corners: bool = False,
    antialias: bool = False,
) -> TensorType:
    """Resizes finite values to `size`. With `antialias`, the filter is Pillow's."""
    require_grid(x)
    require_pairs(1, size=size)
    require(mode in ("bilinear", "bicubic"), f"the mode must be bilinear or bicubic, not {mode!r}")
    flags = align_corners, antialias
    require(all(type(flag) is bool for flag in flags), "align_corners and antialias are bools")
    return TensorType(F32, (x.shape[0], *size, x.width))


class Taps(NamedTuple):
    """Result i of a side is the sum over j of `weights[i, j]` times value `places[i, j]`."""

    places: Array
    weights: Array


def side_taps(shape: tuple[int, ...], *, size: Pair, **filtering: Any) -> list[Taps]:
    """Down and across, for an `x` of this shape and the attributes of `interpolate`."""
    return [_taps(old, new, **filtering) for old, new in zip(shape[1:3], size, strict=True)]


def _taps(old: int, new: int, *, mode: str, align_corners: bool, antialias: bool) -> Taps:
    at = np.arange(new)[:, None]
    if old == new:
        return Taps(at, np.ones((new, 1)))
    step = (old - 1) / (new - 1) if align_corners and new > 1 else 0 if align_corners else old / new
    centres = at * step if align_corners and not antialias else (at + 0.5) * step - 0.5
    stretch = max(step, 1) if antialias else 1
    radius = stretch * (2 if mode == "bicubic" else 1)
    places = np.floor(centres - radius).astype(int) + 1 + np.arange(math.ceil(2 * radius))
    distances = np.abs(places - centres) / stretch
    if mode == "bicubic":
        weights = _cubic(distances, -0.5 if antialias else -0.75)
    else:
        weights = np.maximum(1 - distances, 0)
    if antialias:  # What lies past an edge is left out. Otherwise the edge stands in for it.
        weights = weights * ((places >= 0) & (places < old))
        weights /= weights.sum(1, keepdims=True)
    return Taps(places.clip(0, old - 1), weights)


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' kernel, which has that slope at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def resampled(x: Array, sides: list[Taps]) -> Array:
    for axis, (places, weights) in enumerate(sides, 1):
        ones = (1,) * (3 - axis)
        taps = zip(places.T, weights.T, strict=True)
        x = np.asarray(sum(x.take(at, axis) * weight.reshape(-1, *ones) for at, weight in taps))
    return x


interpolate.reference(lambda x, **attrs: resampled(x, side_taps(x.shape, **attrs)))
interpolate.sharding(by_image_or_channel)


@interpolate.decomposition
def _(x: Tensor, **attrs: Any) -> Tensor:
    for axis, (places, weights) in enumerate(side_taps(x.type.bounds, **attrs), 1):
        factors = constant(weights.reshape(*weights.shape, *[1] * (3 - axis)))
        sums = reduce_sum(gather(x, constant(places), axis=axis) * factors, axis=axis + 1)
        x = sums.reshape(*x.shape[:axis], len(places), *x.shape[axis + 1 :])
    return x
