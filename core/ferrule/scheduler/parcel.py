"""Sends a stage's small inputs as one write, since each costs a GPU's driver microseconds."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ferrule.ir import Array, TensorType
from ferrule.ir.dtypes import array_type
from ferrule.plugin import ALIGNMENT

_MOST_BYTES = 64 << 10


class Parcel:
    """The longest run of inputs, from the first, whose slots lie end to end. Each is sent at its
    limit and with its padding, all of which is its own to overwrite."""

    def __init__(self, inputs: Mapping[str, tuple[int, TensorType]]) -> None:
        """`inputs` has each one's offset in the arena, and its type."""
        ordered = sorted(inputs.items(), key=lambda item: item[1][0])
        self.offset = ordered[0][1][0] if ordered else 0
        room, used = np.zeros(_MOST_BYTES, np.uint8), 0
        self.places: dict[str, Array] = {}
        for name, (offset, type) in ordered:
            start = offset - self.offset
            if start != used + -used % ALIGNMENT or start + type.nbytes > _MOST_BYTES:
                break
            used = start + type.nbytes
            values = room[start:used].view(array_type(type.dtype))
            self.places[name] = values
        self._data = room[:used]

    def filled(self, values: Mapping[str, Array]) -> Array:
        for name, place in self.places.items():
            given = values[name]
            place[: given.size] = given.ravel()
        return self._data
