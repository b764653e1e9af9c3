"""An open SYCL device, as kernelkit sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ferrule.kernelkit import Segment, View
from ferrule.kernelkit.stream import STAGING_BYTES, addresses, take_fault
from ferrule_sycl.adapters import Adapter
from ferrule_sycl.commands import Allocation, HostAllocation, Queue
from ferrule_sycl.recording import SyclRecording


class SyclStream(contextlib.nullcontext[None]):
    """A SYCL queue is not tied to a thread, so there is nothing to enter."""

    def __init__(self, adapter: Adapter, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self._queue = queue = Queue(adapter)
        self._up = HostAllocation(queue, STAGING_BYTES)
        self._down = HostAllocation(queue, STAGING_BYTES)
        self._fault = HostAllocation(queue, 8)
        self.up, self.down = self._up.bytes, self._down.bytes
        take_fault(self._fault.bytes)  # New memory may hold anything.

    def allocate(self, nbytes: int) -> Allocation:
        memory = Allocation(self._queue, nbytes)
        self._queue.clear(memory.address, nbytes)
        return memory

    def upload(self, memory: Allocation, offset: int, nbytes: int, place: int) -> None:
        self._queue.copy(memory.address + offset, self._up.address + place, nbytes)

    def download(self, memory: Allocation, offset: int, nbytes: int, place: int) -> None:
        self._queue.copy(self._down.address + place, memory.address + offset, nbytes)

    def record(
        self, segment: Segment, find: Callable[[View], Allocation], table: Allocation
    ) -> SyclRecording:
        address = addresses(find, self._fault.address)
        return SyclRecording(self._queue, segment, address, table.address)

    def wait(self) -> tuple[int, int] | None:
        self._queue.wait()
        return take_fault(self._fault.bytes)

    def free_memory(self) -> int | None:
        return self._queue.adapter.free_memory()

    def close(self) -> None:
        """Freeing waits for the queue."""
        for memory in (self._up, self._down, self._fault):
            memory.free()
