"""Causal convolutions over a signal, x[time, channels], that comes a stretch at a time."""

from __future__ import annotations

from typing import Protocol

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import Array, Tensor, Weight
from ferrule.nn.parameters import Weights
from ferrule.nn.step import Step


class Stream(Step, Protocol):
    """A step of one sequence, with a fixed number of tokens."""

    def with_past(self, x: Tensor, rows: int, *, repeat: bool = False) -> Tensor:
        """`x` behind the `rows` that came before it at this place in the network. Before a
        signal's start they are zeros, or with `repeat`, copies of its first row."""


def convolve(
    x: Tensor,
    w: Weights,
    stream: Stream,
    width: int | None = None,
    *,
    stride: int = 1,
    repeat: bool = False,
) -> Tensor:
    """By a weight [out, in, taps]. One that strides has two strides of taps."""
    weight = _stored(w.weight(width, x.width, 2 * stride if stride > 1 else None))
    width, _, taps = weight.shape
    if taps > stride:
        x = _as_grid(stream.with_past(x, taps - stride, repeat=repeat))
        x = _as_signal(ir.im2col(x, kernel=(1, taps), stride=(1, stride)))
    return _biased(ir.matmul(x, _matrix(weight, weight.values().reshape(width, -1))), w)


def convolve_transposed(x: Tensor, w: Weights, stream: Stream, *, stride: int) -> Tensor:
    """By a weight [in, out, 2 * stride]."""
    weight = _stored(w.weight(x.width, None, 2 * stride))
    matrix = _matrix(weight, weight.values().reshape(x.width, -1).T)
    return _biased(_overlapped(ir.matmul(stream.with_past(x, 1), matrix), stride), w)


def spread(x: Tensor, w: Weights, stream: Stream, *, stride: int) -> Tensor:
    """A transposed convolution of each channel by itself, by a weight [channels, 1, 2 * stride]."""
    weight = _stored(w.weight(x.width, 1, 2 * stride))
    x = stream.with_past(x, 1)
    windows = x.reshape(*x.shape, 1) * ir.constant(weight.values()[:, 0], weight.name)
    return _overlapped(windows.reshape(x.shape[0], x.width * 2 * stride), stride)


def _overlapped(windows: Tensor, stride: int) -> Tensor:
    """The first window is the last step's, and gives only its second half. The last window's
    second half is left for the next step."""
    sizes = {"kernel": (1, 2 * stride), "stride": (1, stride), "padding": (0, stride)}
    return _as_signal(ir.col2im(_as_grid(windows), **sizes))


def _as_grid(x: Tensor) -> Tensor:
    return x.reshape(1, 1, *x.shape)


def _as_signal(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[2:])


def _biased(x: Tensor, w: Weights) -> Tensor:
    bias = w.bias(x.width)
    return x if bias is None else x + bias


def _stored(tensor: Tensor) -> Weight:
    weight = tensor.origin
    assert isinstance(weight, Weight)
    if weight.dtype.quantized:
        raise ModelError(f"its tensor {weight.name} is {weight.dtype}, and must hold plain floats")
    return weight


def _matrix(weight: Weight, values: Array) -> Tensor:
    """Its values in another order. They keep their type, and so their size."""
    return ir.constant(Weight(weight.name, weight.dtype, values.shape, weight.dtype.encode(values)))
