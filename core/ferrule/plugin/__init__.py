"""What a backend's author imports, beside `ferrule.ir`."""

from ferrule.errors import BackendError, DeviceLostError, InputError, OutOfMemoryError
from ferrule.plugin.contract import (
    API_VERSION,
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
from ferrule.plugin.hooks import hookimpl

__all__ = [
    "API_VERSION",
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
]
