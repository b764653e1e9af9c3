"""Loads dpctl, and binds its C interface.

dpctl's Python classes find devices and make queues. The queue is driven through the C functions
beneath them, which take plain addresses, and arguments that were packed once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ferrule.plugin import BackendError
from ferrule_sycl import packages

# Of `DPCTLKernelArgType`.
UINT32, FLOAT32, POINTER, LOCAL_MEMORY = 5, 8, 10, 12
# Of `DPCTLSyclEventStatusType`.
COMPLETE = 3

VERBOSE = "With DPCTL_VERBOSITY=error, dpctl prints the cause."

_DRIVERS = "OCL_ICD_FILENAMES"
_REF = c_void_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "DPCTLaligned_alloc_device": (_REF, c_size_t, c_size_t, _REF),
    "DPCTLaligned_alloc_host": (_REF, c_size_t, c_size_t, _REF),
    "DPCTLfree_with_queue": (None, _REF, _REF),
    "DPCTLQueue_Memcpy": (_REF, _REF, _REF, _REF, c_size_t),
    "DPCTLQueue_Memset": (_REF, _REF, _REF, c_uint8, c_size_t),
    "DPCTLQueue_SubmitBarrier": (_REF, _REF),
    "DPCTLQueue_SubmitNDRange": (_REF, *[_REF] * 4, c_size_t, _REF, _REF, c_size_t, _REF, c_size_t),
    "DPCTLEvent_Wait": (None, _REF),
    "DPCTLEvent_GetCommandExecutionStatus": (c_int, _REF),
    "DPCTLEvent_Delete": (None, _REF),
    "DPCTLEvent_GetProfilingInfoStart": (c_uint64, _REF),
    "DPCTLEvent_GetProfilingInfoEnd": (c_uint64, _REF),
    "DPCTLKernelBundle_GetKernel": (_REF, _REF, c_char_p),
    "DPCTLWorkGroupMemory_Create": (_REF, c_size_t),
}
_HAS_ASPECT, _INTEGRATED = "_ZNK4sycl3_V16device3hasENS0_6aspectE", 87


@functools.cache
def dpctl() -> Any:
    """Importing it, or the first question to it, makes the runtime look for drivers for good."""
    with _cpu_driver_named():
        try:
            module = importlib.import_module("dpctl")
            importlib.import_module("dpctl.program")
        except ImportError as error:
            cause = "is missing" if error.name == "dpctl" else f"cannot be loaded: {error}"
            raise BackendError(f"The dpctl package {cause}. {packages.CURE}") from None
        if not module.__version__.startswith("0.22."):
            raise BackendError(f"It needs dpctl 0.22, not {module.__version__}. {packages.CURE}")
        module.get_devices()
    return module


@functools.cache
def lib() -> ctypes.CDLL:
    """Through it the SYCL library, on which it depends, is found too."""
    return declared(str(Path(dpctl().__file__).with_name("libDPCTLSyclInterface.so")), _SIGNATURES)


def declared(path: str, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """A library, in which each of these functions has its result and then its parameters."""
    library = ctypes.CDLL(path)
    for name, (result, *parameters) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def is_integrated(device: Any) -> bool:
    """`device.has(aspect::ext_oneapi_is_integrated_gpu)`, which dpctl does not wrap."""
    has = ctypes.CFUNCTYPE(c_bool, _REF, c_int)((_HAS_ASPECT, lib()))
    return bool(has(device.addressof_ref(), _INTEGRATED))


def free_memory(device: Any) -> int | None:
    """Only Level Zero can tell, of a discrete GPU, and with an older driver only under
    ZES_ENABLE_SYSMAN=1."""
    try:
        described = importlib.import_module("dpctl.utils").intel_device_info(device)
    except RuntimeError:  # A driver may claim one of these properties and then refuse it.
        return None
    free: int | None = described.get("free_memory")
    return free


@contextlib.contextmanager
def _cpu_driver_named() -> Iterator[None]:
    """The wheel of Intel's CPU driver registers it under a path that does not exist."""
    driver, before = packages.library("intel-opencl-rt", "libintelocl.so"), os.environ.get(_DRIVERS)
    if driver:
        os.environ[_DRIVERS] = os.pathsep.join(filter(None, [before, str(driver)]))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_DRIVERS, None)
        else:
            os.environ[_DRIVERS] = before
