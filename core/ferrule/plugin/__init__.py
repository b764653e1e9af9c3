"""What a backend's author imports, beside `ferrule.ir`."""

from ferrule.errors import BackendError, DeviceLostError, InputError, OutOfMemoryError
from ferrule.plugin.additions import (
    KernelTime,
    Measured,
    Metered,
    Peaks,
    Peered,
    Profiled,
    Rated,
    Resizable,
    Screening,
)
from ferrule.plugin.contract import (
    ALIGNMENT,
    FEW_TOKENS,
    Backend,
    Buffer,
    Device,
    DeviceInfo,
    DeviceOptions,
    Executable,
    Program,
    Slot,
)
from ferrule.plugin.forks import refuse_if_forked
from ferrule.plugin.groups import (
    Group,
    GroupInfo,
    Grouping,
    Host,
    Mail,
    Need,
    Session,
    Task,
    Work,
)
from ferrule.plugin.hooks import hookimpl
from ferrule.system import may_have_gpu

__all__ = [
    "ALIGNMENT",
    "FEW_TOKENS",
    "Backend",
    "BackendError",
    "Buffer",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceOptions",
    "Executable",
    "Group",
    "GroupInfo",
    "Grouping",
    "Host",
    "InputError",
    "KernelTime",
    "Mail",
    "Measured",
    "Metered",
    "Need",
    "OutOfMemoryError",
    "Peaks",
    "Peered",
    "Profiled",
    "Program",
    "Rated",
    "Resizable",
    "Screening",
    "Session",
    "Slot",
    "Task",
    "Work",
    "hookimpl",
    "may_have_gpu",
    "refuse_if_forked",
]
