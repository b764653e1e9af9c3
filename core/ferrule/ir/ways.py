"""The ways in which an op's work can be shared out. Each op declares its own with `sharding`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ferrule.ir.tensor import Tensor


class Way(NamedTuple):
    """Cut these axes at the same fractions of their lengths, and each part is the same op."""

    inputs: tuple[int | None, ...]
    """The axis of each input, or None if every part needs all of it."""
    output: int | None
    """The axis along which the parts' results join, or None if they are summed. It is that of
    the last output: an updated state stays cut as it was."""


def elementwise(*inputs: Tensor, **attrs: object) -> Iterator[Way]:
    """Any axis. An input that is broadcast along it stays whole."""
    rank = max(len(x.shape) for x in inputs)
    for back in range(1, rank + 1):
        axes = tuple(
            len(x.shape) - back if back <= len(x.shape) and x.shape[-back] != 1 else None
            for x in inputs
        )
        if any(axis is not None for axis in axes):
            yield Way(axes, rank - back)


def other_axes(*inputs: Tensor, axis: int = -1, **attrs: object) -> Iterator[Way]:
    """Any axis but the one that the op works along."""
    rank = len(inputs[0].shape)
    return (Way((other,) * len(inputs), other) for other in range(rank) if other != axis % rank)
