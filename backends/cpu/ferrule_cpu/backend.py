"""The CPU as Ferrule's registry sees it."""

from __future__ import annotations

from pathlib import Path

from ferrule.plugin import DeviceInfo, DeviceOptions
from ferrule_cpu import system, tiers
from ferrule_cpu.device import CpuDevice

# What repacked weights may take of the memory; the rest is for caches and everyone else.
_PACKING_SHARE = 0.75


class CpuBackend:
    name = "cpu"
    api_version = 1

    def __init__(self, library: Path | None = None) -> None:
        """`library` holds the kernels. By default it is that of `tiers.chosen`."""
        self._library = library or tiers.chosen().library

    def devices(self) -> list[DeviceInfo]:
        tier = self._library.stem.removeprefix("kernels_")
        name = f"{system.cpu_name()} ({tier} kernels)"
        return [DeviceInfo(self.name, 0, name, system.memory_bytes(), host=True)]

    def open(self, info: DeviceInfo, options: DeviceOptions) -> CpuDevice:
        threads = options.threads or max(1, system.default_threads() // options.tenants)
        packing_limit = int(info.memory * _PACKING_SHARE / options.tenants)
        return CpuDevice(self._library, threads, packing_limit, options.deterministic)
