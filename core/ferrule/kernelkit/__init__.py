"""What GPU backends share: portable kernels, weight layouts, the launcher and a binary cache."""

from ferrule.kernelkit.cache import BinaryCache
from ferrule.kernelkit.device import KernelDevice
from ferrule.kernelkit.driver import Driver, Recording, Segment
from ferrule.kernelkit.kernel import (
    Kernel,
    foundation,
    portable_kernels,
    read_defines,
    read_kernels,
)
from ferrule.kernelkit.launch import Launch, Size, View
from ferrule.kernelkit.long_tail import LONG_TAIL
from ferrule.kernelkit.lowering import Argument, Lowering, Rule

__all__ = [
    "LONG_TAIL",
    "Argument",
    "BinaryCache",
    "Driver",
    "Kernel",
    "KernelDevice",
    "Launch",
    "Lowering",
    "Recording",
    "Rule",
    "Segment",
    "Size",
    "View",
    "foundation",
    "portable_kernels",
    "read_defines",
    "read_kernels",
]
