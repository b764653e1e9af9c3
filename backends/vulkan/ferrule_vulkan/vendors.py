"""Which of the features that a device offers are worth using, by its maker and driver."""

from __future__ import annotations

from typing import Any

from ferrule_vulkan.api import lib, vk

INTEL = 0x8086

_OPERATIONS = vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
_AMDS_OWN = lib.VK_DRIVER_ID_AMD_PROPRIETARY, lib.VK_DRIVER_ID_AMD_OPEN_SOURCE


def subgroup(vendor: int, v11: Any, v13: Any) -> tuple[int, bool]:
    """The size, or 0, and whether it must be asked for, from the properties of two versions.

    Where there is a choice, 32 keeps AMD's shuffles cheap, and 16 leaves Intel enough registers.
    """
    if v11.subgroupSupportedOperations & _OPERATIONS != _OPERATIONS or v11.subgroupSize < 4:
        return 0, False
    wanted = 16 if vendor == INTEL else 32
    choice = (
        v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        and v13.minSubgroupSize < v13.maxSubgroupSize
        and v13.minSubgroupSize <= wanted <= v13.maxSubgroupSize
        and v13.maxComputeWorkgroupSubgroups * wanted >= 256
    )
    return (wanted, True) if choice else (v11.subgroupSize, False)


def has_real_cores(vendor: int, v12: Any, v13: Any) -> bool:
    """AMD's own drivers offer cooperative matrices on every GPU, and Intel's are slower than plain
    arithmetic before Xe2. Each test is for a trait that came with the first good generation."""
    if v12.driverID == lib.VK_DRIVER_ID_MESA_LLVMPIPE:  # Its compiler crashes on them at 16 lanes.
        return bool(v13.minSubgroupSize == 8)
    if v12.driverID in _AMDS_OWN:
        return bool(v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated)
    return vendor != INTEL or v13.minSubgroupSize >= 16
