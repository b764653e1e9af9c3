"""An open CUDA device, as kernelkit's launcher sees it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ferrule.kernelkit import Segment
from ferrule.plugin import Buffer
from ferrule_cuda.adapters import Adapter
from ferrule_cuda.context import Context
from ferrule_cuda.features import Features
from ferrule_cuda.modules import Modules
from ferrule_cuda.recording import CudaRecording
from ferrule_cuda.source import PORTABLE_THREADS
from ferrule_cuda.transfers import DeviceBuffer, Transfers


class CudaDriver:
    threads = PORTABLE_THREADS

    def __init__(self, adapter: Adapter, features: Features, ptx: Path) -> None:
        self._context = Context(adapter)
        try:
            self._transfers = Transfers(self._context)
            self._modules = Modules(self._context, ptx, features.architecture)
        except BaseException:
            self._context.close()
            raise

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return DeviceBuffer(self._transfers, nbytes)

    def record(self, segment: Segment, buffers: Sequence[Buffer]) -> CudaRecording:
        return CudaRecording(self._context, self._transfers, self._modules, segment, buffers)

    def close(self) -> None:
        self._context.close()
