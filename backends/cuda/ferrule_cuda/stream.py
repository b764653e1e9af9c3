"""An open CUDA device, as kernelkit sees it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from ferrule.kernelkit import Segment, View
from ferrule.kernelkit.stream import STAGING_BYTES, addresses, take_fault
from ferrule.plugin import DeviceInfo
from ferrule_cuda.adapters import Adapter
from ferrule_cuda.api import call
from ferrule_cuda.context import Context
from ferrule_cuda.features import Features
from ferrule_cuda.memory import Allocation, Pinned
from ferrule_cuda.modules import Modules
from ferrule_cuda.peers import Loan, Peers
from ferrule_cuda.recording import CudaRecording
from ferrule_cuda.source import PORTABLE_THREADS


class CudaStream:
    threads = PORTABLE_THREADS

    def __init__(self, adapter: Adapter, features: Features, ptx: Path) -> None:
        self._context = context = Context(adapter)
        try:
            self._peers = Peers(context)
            with context:
                self._up = Pinned(context, STAGING_BYTES)
                self._down = Pinned(context, STAGING_BYTES)
                self._fault = Pinned(context, 8, mapped=True)
                self._fault_address = self._fault.device_address()
            self._modules = Modules(context, ptx, features.architecture)
        except BaseException:
            context.close()
            raise
        self.up, self.down = self._up.bytes, self._down.bytes
        take_fault(self._fault.bytes)  # New memory may hold anything.

    def __enter__(self) -> None:
        self._context.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._context.__exit__()

    def allocate(self, nbytes: int) -> Allocation:
        return Allocation(self._context, nbytes)

    def upload(self, memory: Allocation, offset: int, nbytes: int, place: int) -> None:
        copy = memory.address + offset, self._up.address + place, nbytes
        call("cuMemcpyHtoDAsync", *copy, self._context.stream, doing="uploading")

    def download(self, memory: Allocation, offset: int, nbytes: int, place: int) -> None:
        copy = self._down.address + place, memory.address + offset, nbytes
        call("cuMemcpyDtoHAsync", *copy, self._context.stream, doing="downloading")

    def record(
        self, segment: Segment, find: Callable[[View], Allocation], table: Allocation
    ) -> CudaRecording:
        address = addresses(find, self._fault_address)
        return CudaRecording(self._context, self._modules, segment, address, table.address)

    def wait(self) -> tuple[int, int] | None:
        call("cuStreamSynchronize", self._context.stream, doing="running")
        return take_fault(self._fault.bytes)

    def free_memory(self) -> int:
        return int(call("cuMemGetInfo", doing="measuring its memory")[0])

    def reaches(self, other: DeviceInfo) -> bool:
        return self._peers.reaches(other)

    def lend(self, memory: Allocation, offset: int, nbytes: int) -> Loan:
        return self._peers.lend(memory.address + offset, nbytes)

    def fetch(self, memory: Allocation, offset: int, loan: Loan) -> None:
        self._peers.fetch(memory.address + offset, loan)

    def close(self) -> None:
        self._peers.close()
        self._context.close()
