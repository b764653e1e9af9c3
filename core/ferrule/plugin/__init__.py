"""What a backend's author imports, beside `ferrule.ir`."""

from ferrule.errors import BackendError, InputError
from ferrule.plugin.contract import (
    API_VERSION,
    Backend,
    Buffer,
    Device,
    DeviceInfo,
    DeviceOptions,
    Executable,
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
    "DeviceOptions",
    "Executable",
    "InputError",
    "Program",
    "Slot",
    "hookimpl",
]
