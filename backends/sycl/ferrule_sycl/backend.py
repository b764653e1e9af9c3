"""SYCL as Ferrule's registry sees it. Importing this loads neither dpctl nor kernelkit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule.plugin import Device, DeviceInfo, DeviceOptions
from ferrule_sycl.limits import Limits
from ferrule_sycl.system import may_have_intel_gpu


@dataclass(frozen=True)
class SyclBackend:
    restrict: Callable[[Limits], Limits] = lambda limits: limits
    """Tests run the paths of lesser devices by lowering their limits."""

    name = "sycl"
    api_version = 1

    def worth_asking(self) -> bool:
        """Loading the runtime takes a good part of a second."""
        return may_have_intel_gpu()

    def devices(self) -> list[DeviceInfo]:
        from ferrule_sycl.adapters import adapters

        return [
            DeviceInfo(self.name, x.index, x.name, x.memory, x.software, priority=x.priority)
            for x in adapters()
        ]

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        from ferrule.kernelkit import KernelDevice
        from ferrule_sycl.adapters import adapters
        from ferrule_sycl.attention import attention_rules
        from ferrule_sycl.products import product_rules
        from ferrule_sycl.stream import SyclStream

        adapter = adapters()[info.index]
        limits = self.restrict(adapter.limits)
        rules = product_rules(limits) | attention_rules(limits)
        return KernelDevice(SyclStream(adapter, limits.threads), rules, options)
