"""Runs the portable kernels, and a backend's own, through that backend's stream and dialect.

Only these names are public. The bundled backends also import from the submodules.
"""

from ferrule.kernelkit.contract import Recording, Segment, Stream
from ferrule.kernelkit.device import KernelDevice
from ferrule.kernelkit.kernel import Kernel, Parameter, portable_kernels, read_defines, read_kernels
from ferrule.kernelkit.launch import Launch, Size, View
from ferrule.kernelkit.layouts import foundation
from ferrule.kernelkit.lowering import Lowering, Rule

__all__ = [
    "Kernel",
    "KernelDevice",
    "Launch",
    "Lowering",
    "Parameter",
    "Recording",
    "Rule",
    "Segment",
    "Size",
    "Stream",
    "View",
    "foundation",
    "portable_kernels",
    "read_defines",
    "read_kernels",
]
