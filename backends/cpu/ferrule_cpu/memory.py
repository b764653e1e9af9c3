"""Memory that comes straight from the operating system, and so goes back to it when dropped."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Array
from ferrule.plugin import OutOfMemoryError
from ferrule_cpu import system

_HUGE_PAGE = 2 << 20
_SLAB = 256 << 20
_CACHE_LINE = 64


def _map(nbytes: int, huge: bool) -> Array:
    try:
        return np.frombuffer(system.map_zeros(max(nbytes, 1), huge), np.uint8)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"Cannot allocate {nbytes:,} bytes of memory: {error}.") from None


class HostBuffer:
    def __init__(self, nbytes: int) -> None:
        self._bytes = _map(nbytes, huge=False)
        self.address: int = self._bytes.ctypes.data

    def write(self, offset: int, data: Array) -> None:
        self._bytes[offset : offset + len(data)] = data

    def read(self, offset: int, data: Array) -> None:
        data[:] = self._bytes[offset : offset + len(data)]


class WeightHeap:
    """Lays weights end to end on huge pages, which spares decoding most of its TLB misses."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)
        self.used = 0

    def take(self, nbytes: int) -> Array:
        if nbytes > len(self._free):
            slab = _map(max(nbytes, _SLAB) + _HUGE_PAGE, huge=True)
            self._free = slab[-slab.ctypes.data % _HUGE_PAGE :]
        taken = self._free[:nbytes]
        self._free = self._free[nbytes + -nbytes % _CACHE_LINE :]
        self.used += nbytes
        return taken
