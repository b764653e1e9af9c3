"""Finds the GPUs that Ferrule can use. No context is made, so this takes none of their memory."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ferrule.plugin import BackendError
from ferrule_cuda.api import UPDATE, Handle, call, driver
from ferrule_cuda.features import ARCHITECTURES, CUDA_VERSION, Features

_DOING = "looking for GPUs"
_WITHOUT_CORES = re.compile(r"\b(GTX|MX ?\d+|T\d{3,4}|30HX)\b")
"""The products made of TU116 and TU117. No attribute tells them from the rest of Turing."""


@dataclass(frozen=True)
class Adapter:
    index: int
    """CUDA's own number for it, which follows CUDA_VISIBLE_DEVICES."""
    handle: Handle
    name: str
    memory: int
    driver_version: int
    features: Features


def adapters() -> list[Adapter]:
    """In CUDA's order, which is fastest first unless CUDA_DEVICE_ORDER says otherwise."""
    version = call("cuDriverGetVersion", doing=_DOING)
    major, minor = version // 1000, version % 1000 // 10
    if version and (major, minor) < CUDA_VERSION:  # With 0, cuInit says what is wrong.
        raise BackendError(f"The NVIDIA driver is too old: it has CUDA {major}.{minor}. {UPDATE}")
    call("cuInit", 0, doing=_DOING)
    found = [_describe(index, version) for index in range(call("cuDeviceGetCount", doing=_DOING))]
    usable = [x for x in found if x.features.architecture >= ARCHITECTURES[0]]
    if not usable:
        old = " and ".join(f"{x.name} is sm_{x.features.architecture}" for x in found)
        raise BackendError(
            f"It needs a GPU of sm_{ARCHITECTURES[0]} (Turing) or newer, but "
            f"{old or 'there is none'}. Use the vulkan backend for an older one."
        )
    return usable


def _describe(index: int, version: int) -> Adapter:
    handle = call("cuDeviceGet", index, doing=_DOING)

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, handle, doing=_DOING))

    padded = call("cuDeviceGetName", 256, handle, doing=_DOING)
    name = padded.partition(b"\0")[0].decode(errors="replace")
    architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute(
        "COMPUTE_CAPABILITY_MINOR"
    )
    cores = architecture > 75 or not _WITHOUT_CORES.search(name)
    features = Features(architecture, attribute("MULTIPROCESSOR_COUNT"), cores)
    memory = int(call("cuDeviceTotalMem", handle, doing=_DOING))
    return Adapter(index, handle, name, memory, version, features)
