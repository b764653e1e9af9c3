"""What a backend's author imports, beside `ferrule.ir`."""

from ferrule.errors import BackendError, DeviceLostError, InputError, OutOfMemoryError
from ferrule.plugin.contract import (
    ALIGNMENT,
    API_VERSION,
    FEW_TOKENS,
    Backend,
    Buffer,
    Device,
    DeviceInfo,
    DeviceOptions,
    Executable,
    KernelTime,
    Profiled,
    Program,
    Slot,
)
from ferrule.plugin.hardware import may_have_gpu, refuse_if_forked
from ferrule.plugin.hooks import hookimpl

__all__ = [
    "ALIGNMENT",
    "API_VERSION",
    "FEW_TOKENS",
    "Backend",
    "BackendError",
    "Buffer",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceOptions",
    "Executable",
    "InputError",
    "KernelTime",
    "OutOfMemoryError",
    "Profiled",
    "Program",
    "Slot",
    "hookimpl",
    "may_have_gpu",
    "refuse_if_forked",
]
