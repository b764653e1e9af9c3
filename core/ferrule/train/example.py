"""One text to learn from."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.ir import Array


class Example(NamedTuple):
    tokens: Array
    """int32[length], of 2 or more."""
    scored: Array
    """bool[length]: whether the loss counts the prediction of each token. The first has none."""
