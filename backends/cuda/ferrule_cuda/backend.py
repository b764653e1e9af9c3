"""CUDA as Ferrule's registry sees it. Importing this needs neither a driver nor the bindings."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ferrule_cuda
from ferrule.plugin import BackendError, Device, DeviceInfo, DeviceOptions
from ferrule_cuda.features import DRIVER_RELEASE, Features

_LIBRARY = "libcuda.so.1"


@dataclass(frozen=True)
class CudaBackend:
    restrict: Callable[[Features], Features] = lambda features: features
    """Tests run the paths of lesser devices by taking features away."""
    ptx: Path | None = None
    """The folder of compiled kernels, if not the installed one."""

    name = "cuda"
    api_version = 1

    def devices(self) -> list[DeviceInfo]:
        _import_bindings()
        from ferrule_cuda.adapters import adapters

        self._folder()
        return [
            DeviceInfo(
                self.name,
                adapter.index,
                f"{adapter.name} ({_paths(self.restrict(adapter.features))})",
                adapter.memory,
                priority=3,
            )
            for adapter in adapters()
        ]

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        from ferrule.kernelkit import KernelDevice
        from ferrule_cuda.adapters import adapters
        from ferrule_cuda.attention import attention_rules
        from ferrule_cuda.products import product_rules
        from ferrule_cuda.stream import CudaStream

        (adapter,) = (adapter for adapter in adapters() if adapter.index == info.index)
        features = self.restrict(adapter.features)
        rules = product_rules(features) | attention_rules(features)
        stream = CudaStream(adapter, features, self._folder())
        return KernelDevice(stream, rules, options)

    def _folder(self) -> Path:
        """An editable install keeps what was built apart from the sources."""
        installed = (Path(folder, "ptx") for folder in ferrule_cuda.__path__)
        for folder in [self.ptx] if self.ptx else installed:
            if any(folder.glob("*.ptx")):
                return folder
        raise BackendError(
            "Its kernels were not built, because there was no NVRTC when Ferrule was installed. "
            "Reinstall Ferrule on Linux with pip's --force-reinstall and --no-cache-dir, and "
            "without --no-build-isolation."
        )


def _import_bindings() -> None:
    """The driver is looked for first, which costs a machine without one next to nothing."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        raise BackendError(
            f"There is no NVIDIA driver: {_LIBRARY} cannot be loaded. Install release "
            f"{DRIVER_RELEASE} or newer, on Linux; in a container, also pass the GPU in."
        ) from None
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise BackendError(
            "The cuda-bindings package is missing. Install Ferrule with its cuda extra: "
            'pip install ".[cuda]".'
        ) from None


def _paths(features: Features) -> str:
    return f"sm_{features.architecture}, {'' if features.tensor_cores else 'no '}tensor cores"
