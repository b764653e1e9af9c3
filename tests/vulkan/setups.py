"""The software devices that the backend is tested on, each under the validation layer."""

import os
import platform
import sys
from dataclasses import dataclass, field
from pathlib import Path

CONDA = Path(sys.prefix, "conda")
DEBIAN = Path("/usr")


@dataclass(frozen=True)
class Setup:
    prefix: Path
    """Where the driver and the validation layer come from."""
    shows: str
    """How the device's name must end, so that no setup quietly tests another's shaders."""
    vector_bits: int = 256
    features: dict = field(default_factory=dict)
    """What is replaced. The shaders are then built afresh, by the prefix's own glslc."""

    def environment(self):
        driver = self.prefix / f"share/vulkan/icd.d/lvp_icd.{platform.machine()}.json"
        if not driver.exists():  # Newer packages leave the machine out of the name.
            driver = driver.with_name("lvp_icd.json")
        assert driver.exists(), f"{driver} is missing; scripts/test installs it."
        settings = {
            "VK_ICD_FILENAMES": str(driver),
            "LP_NATIVE_VECTOR_WIDTH": str(self.vector_bits),
            "VK_LAYER_PATH": str(self.prefix / "share/vulkan/explicit_layer.d"),
            "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        }
        if self.prefix == DEBIAN:
            synchronization = "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
            return settings | {"VK_LAYER_ENABLES": synchronization}
        return settings | {
            "LD_LIBRARY_PATH": os.pathsep.join([str(CONDA / "lib"), *_library_path()]),
            "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
            "VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC": "true",
        }


def _library_path():
    return filter(None, [os.environ.get("LD_LIBRARY_PATH")])


SETUPS = {
    "cores-8": Setup(CONDA, "(subgroups of 8, cooperative matrices)"),
    "subgroups-4": Setup(DEBIAN, "(subgroups of 4)", vector_bits=128),
    "baseline": Setup(DEBIAN, "(baseline shaders)", features={"subgroup": 0}),
    "subgroups-16": Setup(CONDA, "(subgroups of 16)", 512, {"pinned": True}),
}

# The shapes of AMD, Intel and NVIDIA. The last gives each row four lanes, as subgroups of 64 do.
EMULATED = {
    "x".join(map(str, shape)): Setup(CONDA, "cooperative matrices)", 512, {"cores": shape})
    for shape in ((16, 16, 16), (8, 16, 16), (16, 8, 8), (4, 8, 16))
}


def complaints(output):
    """The validation layer never changes an exit status; it only prints."""
    marks = "VUID-", "SYNC-HAZARD", "Validation Error", "Validation Warning"
    return [line for line in output.splitlines() if any(mark in line for mark in marks)]
