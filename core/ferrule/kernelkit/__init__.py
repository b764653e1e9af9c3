"""What GPU backends share: portable kernels, weight layouts, the launcher and a binary cache."""

from ferrule.kernelkit.attention import Attention, rules_for_attention
from ferrule.kernelkit.cache import BinaryCache
from ferrule.kernelkit.device import KernelDevice
from ferrule.kernelkit.driver import Driver, Recording, Segment
from ferrule.kernelkit.kernel import (
    Kernel,
    portable_kernels,
    read_defines,
    read_kernels,
)
from ferrule.kernelkit.launch import Launch, Size, View
from ferrule.kernelkit.layouts import foundation
from ferrule.kernelkit.lowering import Argument, Lowering, Rule
from ferrule.kernelkit.product_rules import rules_for_products
from ferrule.kernelkit.products import Product
from ferrule.kernelkit.stream import STAGING_BYTES, Stream, StreamDriver, addresses, take_fault
from ferrule.kernelkit.variants import Entry, Variant, entry_for

__all__ = [
    "STAGING_BYTES",
    "Argument",
    "Attention",
    "BinaryCache",
    "Driver",
    "Entry",
    "Kernel",
    "KernelDevice",
    "Launch",
    "Lowering",
    "Product",
    "Recording",
    "Rule",
    "Segment",
    "Size",
    "Stream",
    "StreamDriver",
    "Variant",
    "View",
    "addresses",
    "entry_for",
    "foundation",
    "portable_kernels",
    "read_defines",
    "read_kernels",
    "rules_for_attention",
    "rules_for_products",
    "take_fault",
]
