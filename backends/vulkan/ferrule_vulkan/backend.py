"""Vulkan as Ferrule's registry sees it. Importing this needs neither a driver nor the bindings."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import ferrule_vulkan
from ferrule.plugin import BackendError, Device, DeviceInfo, DeviceOptions, may_have_gpu
from ferrule_vulkan.features import Features


@dataclass(frozen=True)
class VulkanBackend:
    restrict: Callable[[Features], Features] = lambda features: features
    """Tests run the paths of lesser devices by taking features away."""
    spirv: Path | None = None
    """The folder of compiled shaders, if not the installed one."""

    name = "vulkan"
    api_version = 1

    def worth_asking(self) -> bool:
        return may_have_gpu()

    def devices(self) -> list[DeviceInfo]:
        _import_bindings()
        from ferrule_vulkan.adapters import Instance

        folder = self._folder()
        with Instance() as instance:
            return [
                DeviceInfo(
                    self.name,
                    index,
                    f"{adapter.name} ({_paths(self.restrict(adapter.features), folder)})",
                    adapter.memory,
                    software=adapter.software,
                    priority=adapter.priority,
                )
                for index, adapter in enumerate(instance.adapters())
            ]

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        from ferrule.kernelkit import KernelDevice
        from ferrule_vulkan.attention import attention_rules
        from ferrule_vulkan.products import product_rules
        from ferrule_vulkan.stream import VulkanStream

        folder = self._folder()

        def usable(features: Features) -> Features:
            features = self.restrict(features)
            return features if _has_cores(folder) else replace(features, cores=None)

        stream = VulkanStream(info.index, usable, folder)
        rules = product_rules(stream.features) | attention_rules(stream.features)
        return KernelDevice(stream, rules, options)

    def _folder(self) -> Path:
        """An editable install keeps what was built apart from the sources."""
        installed = (Path(folder, "spirv") for folder in ferrule_vulkan.__path__)
        for folder in [self.spirv] if self.spirv else installed:
            if (folder / "matvec.spv").exists():
                return folder
        raise BackendError(
            "Its shaders were not built, because there was no glslc when Ferrule was installed. "
            "Install glslc (conda-forge's shaderc, or Debian's glslc for the baseline shaders), "
            "then reinstall Ferrule with pip's --force-reinstall and --no-cache-dir."
        )


def _import_bindings() -> None:
    try:
        importlib.import_module("vulkan")
    except ImportError:
        raise BackendError(
            "The vulkan package is missing. Install Ferrule with its vulkan extra: "
            'pip install ".[vulkan]".'
        ) from None
    except OSError:
        raise BackendError(
            "There is no Vulkan loader. Install it (libvulkan1 on Debian) and your GPU's driver."
        ) from None


def _has_cores(folder: Path) -> bool:
    return (folder / "tiled_cores.subgroups.spv").exists()


def _paths(features: Features, folder: Path) -> str:
    if not features.subgroup:
        return "baseline shaders"
    subgroups = f"subgroups of {features.subgroup}"
    if not features.cores:
        return subgroups
    if _has_cores(folder):
        return f"{subgroups}, cooperative matrices"
    return f"{subgroups}; for cooperative matrices, reinstall Ferrule with a newer glslc"
