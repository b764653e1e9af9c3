"""Moves bytes between the host and the device, through pinned memory and in the stream's order.

Small writes wait for the next launch, and a run's results are copied back right behind it. So a
step's inputs, graph and outputs cost one wait.
"""

from __future__ import annotations

from collections.abc import Iterable

from ferrule.ir import Array
from ferrule.plugin import BackendError, InputError
from ferrule_cuda.api import Handle, call
from ferrule_cuda.context import Context
from ferrule_cuda.memory import Allocation, Pinned

Range = tuple[int, int]
"""A device address and a length."""

_STAGING_BYTES = 16 << 20
_PART_BYTES = 2 << 20
"""A long write is sent in parts, so that one crosses the bus while the next is staged."""
_ALIGNMENT = 16


class Transfers:
    def __init__(self, context: Context) -> None:
        self._context = context
        with context:
            self._up, self._down = Pinned(context, _STAGING_BYTES), Pinned(context, _STAGING_BYTES)
            self._fault = Pinned(context, 8, mapped=True)
            self.fault_address = self._fault.device_address()
        self._report = self._fault.bytes.cast("i")
        """An index and one more than its bound, as the dialect's `report` stores them."""
        self._report[1] = 0
        self._writes: list[tuple[Allocation, int, int, int]] = []
        """What is staged and not yet sent: the address, length and place in the staging buffer."""
        self._staged = 0
        self._fetched: list[tuple[int, int, int]] = []
        self._busy = False

    def allocate(self, nbytes: int) -> Allocation:
        self._fetched = []  # The new memory may have the address of one that was freed.
        with self._context:
            self._send()  # A write that waits keeps its memory from being freed.
            self._busy = True
            return Allocation(self._context, nbytes)

    def write(self, memory: Allocation, offset: int, data: Array) -> None:
        self._context.check()
        length = len(data)
        if not 0 <= offset <= memory.nbytes - length:
            raise _outside(offset, length)
        if length > _PART_BYTES:
            for first in range(0, length, _PART_BYTES):
                self.write(memory, offset + first, data[first : first + _PART_BYTES])
                with self._context:
                    self._send()
        elif length:
            self._fetched = []
            if self._staged + length > _STAGING_BYTES:
                self.wait()
            place, self._staged = self._staged, self._staged + length + -length % _ALIGNMENT
            self._up.bytes[place : place + length] = data.data
            self._writes.append((memory, memory.address + offset, length, place))

    def read(self, memory: Allocation, offset: int, data: Array) -> None:
        if not 0 <= offset <= memory.nbytes - len(data):
            raise _outside(offset, len(data))
        self._context.check()
        for first in range(0, len(data), _STAGING_BYTES):
            part = data.data[first : first + _STAGING_BYTES]
            place = self._fetch(memory.address + offset + first, len(part))
            self.wait()
            part[:] = self._down.bytes[place : place + len(part)]
        self.wait()
        if self._report[1]:
            index, bound, self._report[1] = self._report[0], self._report[1] % 2**32 - 1, 0
            raise InputError(f"An index is out of range: {index} is not in 0 to {bound - 1}.")

    def launch(self, graph: Handle, results: Iterable[Range]) -> None:
        """Sends the staged writes, then `graph`, then as many of `results` as there is room for."""
        with self._context:
            self._send()
            self._fetched, self._busy = [], True
            call("cuGraphLaunch", graph, self._context.stream, doing="starting work")
            self._download(results)

    def wait(self) -> None:
        """Afterwards the whole staging buffer is free."""
        if self._busy or self._writes:
            with self._context:
                self._send()
                call("cuStreamSynchronize", self._context.stream, doing="running")
        self._busy, self._staged = False, 0

    def _send(self) -> None:
        for _, address, length, place in self._writes:
            self._busy = True
            copy = address, self._up.address + place, length
            call("cuMemcpyHtoDAsync", *copy, self._context.stream, doing="uploading")
        self._writes = []

    def _download(self, ranges: Iterable[Range]) -> None:
        self._fetched, used = [], 0
        for address, length in ranges:
            if 0 < length <= _STAGING_BYTES - used:
                self._busy = True
                copy = self._down.address + used, address, length
                call("cuMemcpyDtoHAsync", *copy, self._context.stream, doing="downloading")
                self._fetched.append((address, length, used))
                used += length + -length % _ALIGNMENT

    def _fetch(self, address: int, length: int) -> int:
        """Where in the staging buffer these bytes are, or will be when the device is done."""
        for start, fetched, place in self._fetched:
            if start <= address and address + length <= start + fetched:
                return place + address - start
        with self._context:
            self._send()
            self._download([(address, length)])
        return 0


def _outside(offset: int, length: int) -> BackendError:
    return BackendError(f"{length:,} bytes at {offset:,} lie outside their CUDA buffer.")


class DeviceBuffer:
    def __init__(self, transfers: Transfers, nbytes: int) -> None:
        self.memory = transfers.allocate(nbytes)
        self._transfers = transfers

    def write(self, offset: int, data: Array) -> None:
        self._transfers.write(self.memory, offset, data)

    def read(self, offset: int, data: Array) -> None:
        self._transfers.read(self.memory, offset, data)
