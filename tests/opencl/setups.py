"""The software devices that the backend is tested on."""

import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ferrule_opencl.backend import OpenclBackend
from tests.conformance import worker

POCL = {"OCL_ICD_VENDORS": "/etc/OpenCL/vendors/pocl.icd"}
INTEL = {"OCL_ICD_VENDORS": str(Path(sys.prefix, "lib/libintelocl.so"))}
BASELINE = {"subgroups": False, "halves": False, "dots": False}

QUICK_POCL = POCL | {"POCL_WORK_GROUP_SPECIALIZATION": "0"}
"""PoCL otherwise compiles each kernel twice: for its binary, and again at its first launch."""


@dataclass(frozen=True)
class Setup:
    environment: dict
    shows: str
    """How the device's name must end, so that no setup quietly tests another's kernels."""
    features: dict = field(default_factory=dict)
    """What is replaced."""

    def backend(self):
        return OpenclBackend(partial(replace, **self.features))

    def run(self, names, folder, under=()):
        device, results, _ = worker.run_cases(self.backend, names, folder, self.environment, under)
        assert device.endswith(self.shows), device
        return results


SETUPS = {
    "pocl-quick": Setup(QUICK_POCL, "Language (baseline kernels)", BASELINE),
    "pocl": Setup(POCL, "Language (baseline kernels)", BASELINE),
    "intel": Setup(INTEL, "(sub-groups, integer dots)", {"halves": False}),
    # Intel's CPU device keeps subnormal halves, though it does not say so.
    "intel-halves": Setup(INTEL, "(sub-groups, fp16)", {"halves": True, "dots": False}),
    # The least that a device may have, but with units enough to split every key.
    "intel-small": Setup(
        INTEL,
        "(sub-groups, integer dots)",
        {"halves": False, "threads": 16, "local_bytes": 16 << 10, "units": 80},
    ),
}
