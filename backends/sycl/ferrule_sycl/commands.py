"""An in-order queue, and the USM allocations that its commands use."""

from __future__ import annotations

import contextlib
import ctypes
from typing import NoReturn

from ferrule.kernelkit.lifetimes import finalizer
from ferrule.plugin import BackendError, DeviceLostError, OutOfMemoryError
from ferrule_sycl import api
from ferrule_sycl.adapters import Adapter

_ALIGNMENT = 128
"""The most that every driver grants: the size of the largest OpenCL type."""


class Queue:
    def __init__(self, adapter: Adapter, timed: bool = False) -> None:
        self.adapter = adapter
        self._lib, dpctl = api.lib(), api.dpctl()
        properties = ("in_order", "enable_profiling") if timed else ("in_order",)
        try:
            self._queue = dpctl.SyclQueue(adapter.context, adapter.device, property=properties)
        except (dpctl.SyclContextCreationError, dpctl.SyclQueueCreationError) as error:
            raise BackendError(f"Cannot open {adapter.name}: {error} {api.VERBOSE}") from None
        self.ref: int = self._queue.addressof_ref()

    def copy(self, target: int, source: int, length: int) -> None:
        event = self._lib.DPCTLQueue_Memcpy(self.ref, target, source, length)
        self._lib.DPCTLEvent_Delete(event or self.refuse("a copy"))

    def clear(self, address: int, length: int) -> None:
        """A driver may find the memory only now. If it was that, the queue still works."""
        event = self._lib.DPCTLQueue_Memset(self.ref, address, 0, length)
        if not event:
            self.wait()
            raise OutOfMemoryError(f"{self.adapter.name} has no room for {length:,} bytes.")
        self._lib.DPCTLEvent_Delete(event)

    def wait(self) -> None:
        """By a barrier, since dpctl's wait on a queue that has failed ends the process."""
        event = self._lib.DPCTLQueue_SubmitBarrier(self.ref) or self.refuse("a barrier")
        self._lib.DPCTLEvent_Wait(event)
        status = self._lib.DPCTLEvent_GetCommandExecutionStatus(event)
        self._lib.DPCTLEvent_Delete(event)
        if status != api.COMPLETE:
            raise DeviceLostError(f"{self.adapter.name} has failed in a run. {api.VERBOSE}")

    def refuse(self, command: str) -> NoReturn:
        raise DeviceLostError(f"{self.adapter.name} has refused {command}. {api.VERBOSE}")


class Allocation:
    """Freed with its last reference or by `free`, and only once the queue is idle."""

    def __init__(self, queue: Queue, nbytes: int, on_host: bool = False) -> None:
        lib, adapter = api.lib(), queue.adapter
        most = adapter.device.max_mem_alloc_size
        if nbytes > most:
            raise OutOfMemoryError(
                f"Cannot allocate {nbytes:,} bytes on {adapter.name}, which gives {most:,} at once."
            )
        allocate = lib.DPCTLaligned_alloc_host if on_host else lib.DPCTLaligned_alloc_device
        self.address: int = allocate(_ALIGNMENT, nbytes, queue.ref)
        if not self.address:
            raise OutOfMemoryError(f"Cannot allocate {nbytes:,} bytes for {adapter.name}.")
        self.free = finalizer(self, _free, queue, self.address)


class HostAllocation(Allocation):
    """Host memory that copies need not wait for, and that kernels can reach."""

    def __init__(self, queue: Queue, nbytes: int) -> None:
        super().__init__(queue, nbytes, on_host=True)
        self.bytes = memoryview((ctypes.c_ubyte * nbytes).from_address(self.address)).cast("B")


def _free(queue: Queue, address: int) -> None:
    with contextlib.suppress(DeviceLostError):
        queue.wait()
        api.lib().DPCTLfree_with_queue(address, queue.ref)
