"""Has the device build a kernel from its SPIR-V, once for each set of constants.

What is built lasts as long as the process.
"""

from __future__ import annotations

import functools
from typing import Any

from ferrule.kernelkit import Launch
from ferrule.plugin import BackendError
from ferrule_sycl import api, spirv
from ferrule_sycl.adapters import Adapter
from ferrule_sycl.modules import modules
from ferrule_sycl.opencl_bundle import OpenClBundle
from ferrule_sycl.source import entry_name


def kernel_for(adapter: Adapter, launch: Launch) -> int:
    """A `DPCTLSyclKernelRef`."""
    return _built(adapter, launch.kernel.name, (launch.threads, *launch.constants.values()))[0]


@functools.cache
def _built(adapter: Adapter, name: str, constants: tuple[int, ...]) -> tuple[int, object]:
    """The kernel, and the bundle that must outlive it."""
    module = spirv.specialized(modules()[entry_name(name)], constants)
    try:
        bundle = (OpenClBundle if adapter.over_opencl else dpctl_bundle)(adapter, module)
    except BackendError as error:
        raise BackendError(f"{adapter.name} cannot build the kernel {name}: {error}") from None
    entry = entry_name(name).encode()
    kernel = api.lib().DPCTLKernelBundle_GetKernel(bundle.addressof_ref(), entry)
    if not kernel:
        raise BackendError(f"{adapter.name} cannot load the kernel {name}. {api.VERBOSE}")
    return kernel, bundle


def dpctl_bundle(adapter: Adapter, module: bytes) -> Any:
    """For Level Zero, whose driver has a cache of its own."""
    dpctl = api.dpctl()
    try:
        queue = dpctl.SyclQueue(adapter.context, adapter.device)
        return dpctl.program.create_program_from_spirv(queue, module)
    except dpctl.program.SyclProgramCompilationError:
        raise BackendError(f"its driver refuses the SPIR-V. {api.VERBOSE}") from None
