"""An open OpenCL device, as kernelkit sees it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ferrule.kernelkit import Launch, Segment, View
from ferrule.kernelkit.stream import STAGING_BYTES, take_fault
from ferrule.plugin import BackendError, DeviceLostError, OutOfMemoryError
from ferrule_opencl.adapters import Adapter
from ferrule_opencl.api import cl
from ferrule_opencl.features import Features
from ferrule_opencl.programs import Programs
from ferrule_opencl.recording import OpenclRecording, arguments
from ferrule_opencl.source import source_for

_STATUS = cl.status_code
_FULL = _STATUS.MEM_OBJECT_ALLOCATION_FAILURE, _STATUS.OUT_OF_HOST_MEMORY
_LOST = (
    _STATUS.OUT_OF_RESOURCES,
    _STATUS.INVALID_COMMAND_QUEUE,
    _STATUS.DEVICE_NOT_AVAILABLE,
    _STATUS.EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST,
)
"""OpenCL has no code for a lost device. Drivers give these after a reset or a kernel's fault."""


class _Memory(cl.Buffer):  # type: ignore[misc]
    """A subclass can be weakly referenced."""


class OpenclStream:
    def __init__(self, adapter: Adapter, features: Features) -> None:
        self.threads = features.threads
        self._adapter = adapter
        self._features = features
        self._pending: list[cl.Event] = []
        """Since the last wait. Dropping a copy's event would wait for the copy."""
        self._report = np.zeros(2, np.int32)
        self._lost: str | None = None
        with self:
            self._context = cl.Context([adapter.device])
            self._queue = cl.CommandQueue(self._context)
            self._programs = Programs(self._context, adapter)
            self._fault = self.allocate(16)
            self.up, self.down = self._pinned(), self._pinned()

    def __enter__(self) -> None:
        if self._lost:
            raise DeviceLostError(self._lost)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object, /) -> None:
        if not isinstance(error, cl.Error):
            return
        name = self._adapter.name
        if error.code in _FULL:
            raise OutOfMemoryError(f"{name} ran out of memory: {error}.") from None
        if error.code in _LOST:
            self._lost = (
                f"{name} stopped working: {error}. A GPU that drives a display limits each "
                "kernel's time, which a smaller prefill_chunk shortens."
            )
            raise DeviceLostError(self._lost) from None
        raise BackendError(f"OpenCL failed on {name}: {error}.") from None

    def allocate(self, nbytes: int) -> cl.Buffer:
        """A driver may find the memory only at its first use, so this waits for the zeros."""
        name, most = self._adapter.name, self._adapter.device.max_mem_alloc_size
        if nbytes > most:
            raise OutOfMemoryError(
                f"Cannot allocate {nbytes:,} bytes on {name}, whose largest buffer is {most:,}."
            )
        self._queue.finish()  # What fails from here on is this allocation, and no earlier work.
        try:
            memory = _Memory(self._context, cl.mem_flags.READ_WRITE, nbytes)
            cl.enqueue_fill_buffer(self._queue, memory, np.zeros(4, np.uint32), 0, nbytes).wait()
        except cl.Error as error:
            if error.code not in (*_FULL, _STATUS.OUT_OF_RESOURCES):
                raise
            raise OutOfMemoryError(f"{name} has no room for {nbytes:,} bytes: {error}.") from None
        return memory

    def upload(self, memory: cl.Buffer, offset: int, nbytes: int, place: int) -> None:
        data = self.up[place : place + nbytes]
        copy = cl.enqueue_copy(self._queue, memory, data, dst_offset=offset, is_blocking=False)
        self._pending.append(copy)

    def download(self, memory: cl.Buffer, offset: int, nbytes: int, place: int) -> None:
        data = self.down[place : place + nbytes]
        copy = cl.enqueue_copy(self._queue, data, memory, src_offset=offset, is_blocking=False)
        self._pending.append(copy)

    def record(
        self, segment: Segment, find: Callable[[View], cl.Buffer], table: cl.Buffer
    ) -> OpenclRecording:
        def bound(launch: Launch) -> cl.Kernel:
            source = source_for(launch, self._features)
            kernel = self._programs.kernel(source)
            given = table, *arguments(launch, source.entry.passed, find, self._fault)
            for place, argument in enumerate(given):
                kernel.set_arg(place, argument)
            return kernel

        kernels = list(map(bound, segment.launches))
        return OpenclRecording(self._queue, segment, kernels, self._pending)

    def wait(self) -> tuple[int, int] | None:
        # It blocks. Only through its wait list must a driver tell of a command that was killed.
        cl.enqueue_copy(self._queue, self._report, self._fault, wait_for=self._pending)
        self._pending.clear()
        if fault := take_fault(self._report.data):
            cl.enqueue_copy(self._queue, self._fault, np.zeros_like(self._report))
        return fault

    def free_memory(self) -> int | None:
        return self._adapter.free_memory()

    def close(self) -> None:
        with contextlib.suppress(cl.Error):
            self._queue.finish()
        self._pending.clear()
        self.up = self.down = memoryview(b"")

    def _pinned(self) -> memoryview:
        """Drivers copy fastest from the mapping of a buffer that they allocated on the host."""
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, STAGING_BYTES)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        mapped, _ = cl.enqueue_map_buffer(self._queue, buffer, access, 0, STAGING_BYTES, np.uint8)
        return memoryview(mapped)
