"""Finds the devices that Ferrule can use. No context is made."""

from __future__ import annotations

import re
from dataclasses import dataclass

import pyopencl as cl

from ferrule.plugin import BackendError
from ferrule_opencl.features import Features

_MOST_THREADS = 128
"""A larger group gains nothing here, and a phone's registers may not hold one."""
_FEWEST_THREADS = 16
_LEAST_LOCAL_BYTES = 16 << 10
_CURE = (
    "Install your GPU's OpenCL driver (on Debian: intel-opencl-icd, mesa-opencl-icd or "
    "nvidia-opencl-icd), or pocl-opencl-icd to try it on the CPU."
)


@dataclass(frozen=True)
class Adapter:
    device: cl.Device
    name: str
    priority: int
    """0 for a CPU."""
    features: Features

    @property
    def identity(self) -> str:
        """All that a program's binary depends on, but its source."""
        device, platform = self.device, self.device.platform
        return f"{platform.name} {platform.version} {device.name} {device.driver_version}"


def adapters() -> list[Adapter]:
    """The best first, and otherwise in the drivers' order."""
    usable, problems = [], []
    for platform in _platforms():
        try:
            for device in platform.get_devices():
                if flaw := _flaw(device):
                    problems.append(f"{device.name.strip()} {flaw}.")
                else:
                    usable.append(_describe(device))
        except cl.Error as error:  # A driver with no hardware must not hide the others.
            problems.append(f"The driver {platform.name} says: {error}.")
    if not usable:
        raise BackendError(f"{' '.join(problems) or 'No OpenCL driver finds a device.'} {_CURE}")
    return sorted(usable, key=lambda adapter: -adapter.priority)


def _platforms() -> list[cl.Platform]:
    try:
        return list(cl.get_platforms())
    except cl.Error as error:
        raise BackendError(f"There is no OpenCL driver ({error}). {_CURE}") from None


def _version(text: str) -> tuple[int, ...]:
    """From "OpenCL 3.0 ..." or "OpenCL C 1.2 ...", the forms that the standard fixes."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _threads(device: cl.Device) -> int:
    most = min(device.max_work_group_size, device.max_work_item_sizes[0], _MOST_THREADS)
    return 1 << most.bit_length() - 1


def _flaw(device: cl.Device) -> str | None:
    if _version(device.version) < (1, 2):
        return f"has {device.version.strip()}, and 1.2 is needed"
    checks = {
        "is not available": device.available,
        "has no compiler": device.compiler_available,
        "is big-endian": device.endian_little,
        "has no infinities or NaNs": device.single_fp_config & cl.device_fp_config.INF_NAN,
        f"has work groups of under {_FEWEST_THREADS} threads": _threads(device) >= _FEWEST_THREADS,
        f"has under {_LEAST_LOCAL_BYTES:,} bytes of local memory": (
            device.local_mem_size >= _LEAST_LOCAL_BYTES
        ),
    }
    return next((flaw for flaw, sound in checks.items() if not sound), None)


def _describe(device: cl.Device) -> Adapter:
    extensions = set(device.extensions.split())
    # A 3.0 device may say 1.2 here, since that is the newest that it has the whole of.
    two = _version(device.opencl_c_version) >= (2, 0)
    language = "3.0" if _version(device.version) >= (3, 0) else "2.0" if two else "1.2"
    features = Features(
        _threads(device),
        device.local_mem_size,
        device.max_compute_units,
        language,
        subgroups="cl_intel_subgroups" in extensions
        or ("cl_khr_subgroups" in extensions and language != "1.2"),
        # Small weights are subnormal halves, which a device may otherwise flush to zero.
        halves="cl_khr_fp16" in extensions
        and bool(device.half_fp_config & cl.device_fp_config.DENORM),
        dots="cl_khr_integer_dot_product" in extensions and language != "1.2",
    )
    emulated = device.type & cl.device_type.CPU or not device.type & cl.device_type.GPU
    priority = 0 if emulated else 1 if device.host_unified_memory else 2
    return Adapter(device, f"{device.name.strip()}, {device.platform.name}", priority, features)
