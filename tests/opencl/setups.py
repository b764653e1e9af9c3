"""The software devices that the backend is tested on."""

import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ferrule_opencl import stream
from ferrule_opencl.backend import OpenclBackend
from tests.conformance import worker

POCL = {"OCL_ICD_VENDORS": "/etc/OpenCL/vendors/pocl.icd", "POCL_WORK_GROUP_SPECIALIZATION": "1"}
INTEL = {"OCL_ICD_VENDORS": str(Path(sys.prefix, "lib/libintelocl.so"))}
BASELINE = {"subgroups": False, "halves": False, "dots": False}

QUICK_POCL = POCL | {"POCL_WORK_GROUP_SPECIALIZATION": "0"}
"""PoCL otherwise compiles each kernel twice: for its binary, and again at its first launch."""


def edit_sources(patch, old, new, source_for=stream.source_for):
    def edited(*arguments):
        source = source_for(*arguments)
        return replace(source, text=source.text.replace(old, new))

    patch(stream, "source_for", edited)


@dataclass(frozen=True)
class Setup:
    environment: dict
    shows: str
    """How the device's name must end, so that no setup quietly tests another's kernels."""
    features: dict = field(default_factory=dict)
    """What is replaced."""
    subgroup: int | None = None
    """The size of a sub-group, if not the compiler's choice."""

    def backend(self):
        if self.subgroup:
            pinned = f"__kernel __attribute__((intel_reqd_sub_group_size({self.subgroup})))"
            edit_sources(setattr, "__kernel", pinned)
        return OpenclBackend(partial(replace, **self.features))

    def run(self, names, folder, under=()):
        device, results, _ = worker.run_cases(self.backend, names, folder, self.environment, under)
        assert device.endswith(self.shows), device
        return results


SETUPS = {
    "pocl-quick": Setup(QUICK_POCL, "Language (baseline kernels)", BASELINE),
    "pocl": Setup(POCL, "Language (baseline kernels)", BASELINE),
    "intel": Setup(INTEL, "(sub-groups, fp16, integer dots)"),
    "intel-halves": Setup(INTEL, "(sub-groups, fp16)", {"dots": False}),
    # The least that a device may have, but with units enough to split every key.
    "intel-small": Setup(
        INTEL,
        "(sub-groups, integer dots)",
        {"halves": False, "threads": 16, "local_bytes": 16 << 10, "units": 80},
    ),
    "intel-wide": Setup(INTEL, "(sub-groups, fp16, integer dots)", subgroup=32),
}
