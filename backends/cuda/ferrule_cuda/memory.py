"""Device memory, and pinned host memory. Both are made inside `with context`."""

from __future__ import annotations

import ctypes

from ferrule.plugin import OutOfMemoryError
from ferrule_cuda.api import call, driver
from ferrule_cuda.context import Context


class Allocation:
    """Zeros, once the stream gets to them."""

    def __init__(self, context: Context, nbytes: int) -> None:
        adapter = context.adapter
        if nbytes > adapter.memory:
            raise OutOfMemoryError(
                f"Cannot allocate {nbytes:,} bytes on {adapter.name}, which has {adapter.memory:,}."
            )
        doing = f"allocating {nbytes:,} bytes"
        pointer = call("cuMemAlloc", nbytes, doing=doing)
        self.address = int(context.adopt(self, pointer, "cuMemFree"))
        call("cuMemsetD8Async", pointer, 0, nbytes, context.stream, doing=doing)


class Pinned:
    """Host memory that copies need not wait for. Kernels can reach it too, if it is `mapped`."""

    def __init__(self, context: Context, nbytes: int, mapped: bool = False) -> None:
        flags, doing = driver.CU_MEMHOSTALLOC_DEVICEMAP * mapped, "pinning host memory"
        self.address = int(call("cuMemHostAlloc", nbytes, flags, doing=doing))
        context.adopt(self, self.address, "cuMemFreeHost")
        self.bytes = memoryview((ctypes.c_ubyte * nbytes).from_address(self.address)).cast("B")

    def device_address(self) -> int:
        return int(call("cuMemHostGetDevicePointer", self.address, 0, doing="mapping host memory"))
