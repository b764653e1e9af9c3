"""OpenCL as Ferrule's registry sees it. Importing this needs neither a driver nor pyopencl."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass

from ferrule.plugin import BackendError, Device, DeviceInfo, DeviceOptions, may_have_gpu
from ferrule_opencl.features import Features


@dataclass(frozen=True)
class OpenclBackend:
    restrict: Callable[[Features], Features] = lambda features: features
    """Tests run the paths of lesser devices by taking features away."""

    name = "opencl"
    api_version = 1

    def worth_asking(self) -> bool:
        return may_have_gpu()

    def devices(self) -> list[DeviceInfo]:
        try:
            importlib.import_module("ferrule_opencl.api")
        except ImportError as error:
            raise BackendError(
                f"Cannot import pyopencl ({error}). Install Ferrule with its opencl extra: "
                'pip install ".[opencl]".'
            ) from None
        from ferrule_opencl.adapters import adapters

        return [
            DeviceInfo(
                self.name,
                index,
                f"{adapter.name} ({self.restrict(adapter.features)})",
                adapter.device.global_mem_size,
                software=adapter.priority == 0,
                priority=adapter.priority,
            )
            for index, adapter in enumerate(adapters())
        ]

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        from ferrule.kernelkit import KernelDevice
        from ferrule_opencl.adapters import adapters
        from ferrule_opencl.attention import attention_rules
        from ferrule_opencl.products import product_rules
        from ferrule_opencl.stream import OpenclStream

        adapter = adapters()[info.index]
        features = self.restrict(adapter.features)
        rules = product_rules(features) | attention_rules(features)
        return KernelDevice(OpenclStream(adapter, features), rules, options)
