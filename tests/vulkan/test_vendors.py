from types import SimpleNamespace

import pytest

from ferrule_vulkan import vendors
from ferrule_vulkan.api import lib

AMD, NVIDIA = 0x1002, 0x10DE


@pytest.mark.parametrize(
    ("vendor", "driver", "sizes", "mixed_dot", "subgroup", "cores"),
    [
        (NVIDIA, "NVIDIA_PROPRIETARY", (32, 32, 32), True, (32, False), True),
        (AMD, "MESA_RADV", (64, 64, 64), False, (64, False), True),
        (AMD, "AMD_PROPRIETARY", (32, 64, 64), False, (32, True), False),
        (AMD, "AMD_PROPRIETARY", (32, 64, 64), True, (32, True), True),
        (vendors.INTEL, "INTEL_OPEN_SOURCE_MESA", (8, 32, 32), True, (16, True), False),
        (vendors.INTEL, "INTEL_OPEN_SOURCE_MESA", (16, 32, 32), True, (16, True), True),
        (0x10005, "MESA_LLVMPIPE", (16, 16, 16), False, (16, False), False),
        (0x5143, "QUALCOMM_PROPRIETARY", (64, 64, 128), False, (64, False), True),
    ],
)
def test_choices(vendor, driver, sizes, mixed_dot, subgroup, cores):
    properties = SimpleNamespace(
        **dict(zip(("minSubgroupSize", "subgroupSize", "maxSubgroupSize"), sizes, strict=True)),
        driverID=getattr(lib, f"VK_DRIVER_ID_{driver}"),
        subgroupSupportedOperations=0xFF,
        requiredSubgroupSizeStages=0xFF,
        maxComputeWorkgroupSubgroups=32,
        integerDotProduct4x8BitPackedMixedSignednessAccelerated=mixed_dot,
    )
    assert vendors.subgroup(vendor, properties, properties) == subgroup
    assert vendors.has_real_cores(vendor, properties, properties) == cores
