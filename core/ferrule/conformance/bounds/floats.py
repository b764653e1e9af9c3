"""The sizes of roundings, and what they do to a sum."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.ir import Array, Node
from ferrule.ir.tensor import OPS

ULP = 2.0**-23
"""One step of a float32, relative to its value."""
TINY = 2.0**-126
"""Anything smaller is subnormal, and may be flushed to zero."""
HALF = 2.0**-10
"""One step of a float16. A whole step, since a GPU may round toward zero."""
HALF_TINY = 2.0**-24
INT8 = 1 / 127
"""One step of an int8, relative to the largest value in its block."""
BLOCK = 32

_SPREAD = 4
"""Many independent roundings stay within this many times the root of their summed squared bounds.
That is about 7 standard deviations."""


@dataclass(frozen=True)
class Use:
    """One output of a node, with the reference's values in float64."""

    node: Node
    arguments: list[Array]
    result: Array
    index: int


def meaning(name: str, *arguments: Array, **attrs: Any) -> Array:
    reference = OPS[name].evaluate
    assert reference
    return np.asarray(reference(*arguments, **attrs))


def peaks(x: Array, block: int = BLOCK) -> Array:
    """For each value, the largest magnitude in its block."""
    blocks = np.abs(x).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    return np.asarray(blocks.max(-1).repeat(block, -1))


def summing(terms: int) -> float:
    """The error of a float32 sum in any order, relative to the sum of the magnitudes."""
    return (4 + math.sqrt(terms)) * ULP


def norming(width: int) -> float:
    """Half of the sum's error, then a root, two divisions and a product."""
    return summing(width) / 2 + 12 * ULP


def dot(a: Array, b: Array) -> Array:
    return np.asarray(a @ b.swapaxes(-1, -2))


def scattered(errors: Array, w: Array) -> Array:
    """What independent `errors` of a row add to its products with the rows of `w`."""
    return np.asarray(np.minimum(dot(errors, w), _SPREAD * np.sqrt(dot(errors**2, w**2))))
