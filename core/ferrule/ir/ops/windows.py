"""Windows that slide over x[batch, height, width, channels]: convolutions and pooling.

The batch may be a run-time length, and a sequence has height 1. Sizes are (height, width) pairs.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from ferrule.ir.dtypes import F32, Array
from ferrule.ir.op import op, require, require_floats
from ferrule.ir.ops.arithmetic import reduce_max, reduce_sum, zeros_like
from ferrule.ir.ops.movement import concat, gather, narrow, transpose
from ferrule.ir.tensor import Tensor, TensorType, constant
from ferrule.ir.ways import Way

Pair = tuple[int, int]

LONGEST = 2**30
"""Of any size, and of a padded side, so that kernels can count in 32 bits."""


def require_grid(x: Tensor) -> None:
    require_floats(x)
    require(len(x.shape) == 4, "needs [batch, height, width, channels]")


def require_pairs(least: int, **pairs: object) -> None:
    for name, pair in pairs.items():
        require(
            isinstance(pair, tuple)
            and len(pair) == 2
            and all(type(size) is int and least <= size <= LONGEST for size in pair),
            f"{name} must be a tuple of two integers from {least} to 2**30, not {pair!r}",
        )


def by_image_or_channel(x: Tensor, **attrs: object) -> list[Way]:
    return [Way((0,), 0), Way((3,), 3)]


def _counts(size: tuple[int, ...], kernel: Pair, stride: Pair, padding: Pair, gaps: Pair) -> Pair:
    """How many windows fit down and across."""
    require_pairs(1, kernel=kernel, stride=stride, dilation=gaps)
    require_pairs(0, padding=padding)
    padded = tuple(length + 2 * margin for length, margin in zip(size, padding, strict=True))
    require(max(padded) <= LONGEST, f"a padded side may be at most 2**30, and these are {padded}")
    reach = tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, gaps, strict=True))
    down, across = ((padded[i] - reach[i]) // stride[i] + 1 for i in range(2))
    require(min(down, across) > 0, f"a window of {reach} does not fit in {padded}, with padding")
    return down, across


@op(rowwise=slice(1))
def im2col(
    x: Tensor,
    *,
    kernel: Pair,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    dilation: Pair = (1, 1),
) -> TensorType:
    """Each window as a row of channels * kh * kw, the channel slowest, with zeros for padding.

    Its product with a weight [out, channels, kh, kw], flattened, is the convolution.
    """
    require_grid(x)
    counts = _counts(x.type.bounds[1:3], kernel, stride, padding, dilation)
    return TensorType(F32, (x.shape[0], *counts, x.width * kernel[0] * kernel[1]))


@op(rowwise=slice(1))
def col2im(
    columns: Tensor, *, kernel: Pair, stride: Pair = (1, 1), padding: Pair = (0, 0)
) -> TensorType:
    """The adjoint of `im2col`: adds each window's row into its place, and cuts the padding off.

    A side is (windows - 1) * stride + kernel - 2 * padding. After a product, it is a transposed
    convolution.
    """
    require_grid(columns)
    require_pairs(1, kernel=kernel, stride=stride)
    require_pairs(0, padding=padding)
    channels, spare = divmod(columns.width, kernel[0] * kernel[1])
    require(not spare, f"a row is no whole number of windows of {kernel}")
    size = _covered(columns.type.bounds[1:3], kernel, stride, padding)
    require(min(size) > 0, f"a padding of {padding} leaves nothing")
    _counts(size, kernel, stride, padding, (1, 1))
    return TensorType(F32, (columns.shape[0], *size, channels))


@op(rowwise=slice(1))
def pool(
    x: Tensor, *, kernel: Pair, stride: Pair, mode: Literal["mean", "max"] = "mean"
) -> TensorType:
    """The mean or the largest of each whole window, for each channel."""
    require_grid(x)
    require(mode in ("mean", "max"), f"the mode must be mean or max, not {mode!r}")
    counts = _counts(x.type.bounds[1:3], kernel, stride, (0, 0), (1, 1))
    return TensorType(F32, (x.shape[0], *counts, x.width))


def _covered(counts: tuple[int, ...], kernel: Pair, stride: Pair, padding: Pair) -> Pair:
    height, width = ((counts[i] - 1) * stride[i] + kernel[i] - 2 * padding[i] for i in range(2))
    return height, width


def _taps(counts: tuple[int, ...], kernel: Pair, stride: Pair, gaps: Pair) -> Iterator[Any]:
    """For each place in a window, the index of what all windows have there, in the padded grid."""
    for tap in itertools.product(*map(range, kernel)):
        spans = zip(tap, gaps, counts, stride, strict=True)
        yield slice(None), *(slice(at * gap, at * gap + n * by, by) for at, gap, n, by in spans)


def _windows(x: Array, kernel: Pair, stride: Pair, padding: Pair, gaps: Pair) -> Array:
    """[batch, down, across, channels, kh * kw]"""
    counts = _counts(x.shape[1:3], kernel, stride, padding, gaps)
    padded = np.pad(x, [(margin, margin) for margin in (0, *padding, 0)])
    return np.stack([padded[tap] for tap in _taps(counts, kernel, stride, gaps)], -1)


@im2col.reference
def _(x: Array, *, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Array:
    windows = _windows(x, kernel, stride, padding, dilation)
    return windows.reshape(*windows.shape[:3], x.shape[3] * windows.shape[4])


@col2im.reference
def _(columns: Array, *, kernel: Pair, stride: Pair, padding: Pair) -> Array:
    counts, area = columns.shape[1:3], kernel[0] * kernel[1]
    height, width = _covered(counts, kernel, stride, (0, 0))
    sums = np.zeros((len(columns), height, width, columns.shape[3] // area))
    for at, tap in enumerate(_taps(counts, kernel, stride, (1, 1))):
        sums[tap] += columns[..., at::area]
    return sums[:, padding[0] : height - padding[0], padding[1] : width - padding[1]]


@pool.reference
def _(x: Array, *, kernel: Pair, stride: Pair, mode: str) -> Array:
    windows = _windows(x, kernel, stride, (0, 0), (1, 1))
    return np.asarray(windows.max(-1) if mode == "max" else windows.mean(-1, dtype=np.float64))


def _taken(x: Tensor, places: Array, axis: int) -> Tensor:
    """A gather that gives zeros for places that are out of range."""
    length = x.type.bounds[axis]
    inside = (places >= 0) & (places < length)
    if not inside.all():
        x = concat(x, zeros_like(narrow(x, start=0, stop=1, axis=axis)), axis=axis)
    return gather(x, constant(np.where(inside, places, length)), axis=axis)


@im2col.decomposition
def _(x: Tensor, *, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    result = im2col.rule(x, kernel=kernel, stride=stride, padding=padding, dilation=dilation)
    assert isinstance(result, TensorType)
    for i in (1, 0):
        starts = np.arange(result.bounds[1 + i]) * stride[i] - padding[i]
        x = _taken(x, starts[:, None] + np.arange(kernel[i]) * dilation[i], 1 + i)
    return transpose(x, axes=(0, 1, 3, 5, 2, 4)).reshape(*result.shape)


@col2im.decomposition
def _(columns: Tensor, *, kernel: Pair, stride: Pair, padding: Pair) -> Tensor:
    """Along each side in turn, a place gathers from the windows that cover it."""
    batch, (down, across) = columns.shape[0], columns.type.bounds[1:3]
    channels = columns.width // (kernel[0] * kernel[1])
    x = transpose(columns.reshape(batch, down, across, channels, *kernel), axes=(0, 1, 4, 2, 5, 3))
    x = x.reshape(batch, down * kernel[0], across * kernel[1], channels)
    for i, length in enumerate(_covered((down, across), kernel, stride, padding)):
        last, phase = np.divmod(np.arange(length)[:, None] + padding[i], stride[i])
        back = np.arange(-(-kernel[i] // stride[i]))
        taps = phase + back * stride[i]
        places = np.where(taps < kernel[i], (last - back) * kernel[i] + taps, -1)
        sums = reduce_sum(_taken(x, places, 1 + i), axis=2 + i)
        x = sums.reshape(*x.shape[: 1 + i], length, *x.shape[2 + i :])
    return x


@pool.decomposition
def _(x: Tensor, *, kernel: Pair, stride: Pair, mode: str) -> Tensor:
    columns, area = im2col(x, kernel=kernel, stride=stride), kernel[0] * kernel[1]
    windows = columns.reshape(*columns.shape[:3], x.width, area)
    pooled = reduce_max(windows) if mode == "max" else reduce_sum(windows) / area
    return pooled.reshape(*pooled.shape[:4])


im2col.sharding(by_image_or_channel)
pool.sharding(by_image_or_channel)
# A cut of the columns' rows could fall inside a channel's window.
col2im.sharding(lambda columns, **attrs: [Way((0,), 0)])
