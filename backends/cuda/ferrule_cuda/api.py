"""The CUDA driver's calls, with their failures as Ferrule's errors."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

from ferrule.plugin import BackendError, DeviceLostError, OutOfMemoryError
from ferrule_cuda.features import CUDA_VERSION, DRIVER_RELEASE

__all__ = ["UPDATE", "Handle", "attempt", "call", "driver"]

Handle = Any

UPDATE = "Install NVIDIA's driver {} or newer, which has CUDA {}.{}.".format(
    DRIVER_RELEASE, *CUDA_VERSION
)

_REINSTALL = "Reinstall Ferrule with pip's --force-reinstall and --no-cache-dir."
_NO_COMPILER = "The driver's PTX compiler is missing. Install libnvidia-ptxjitcompiler to match it."
_CURES = {
    "NO_DEVICE": "The driver finds no GPU. Check nvidia-smi, and CUDA_VISIBLE_DEVICES.",
    "NOT_INITIALIZED": "CUDA does not survive a fork. Start child processes with 'spawn'.",
    "STUB_LIBRARY": "A toolkit's stub was loaded. Take its stubs folder off LD_LIBRARY_PATH.",
    "DEVICE_UNAVAILABLE": "Another process has the GPU to itself. See nvidia-smi.",
    "SYSTEM_DRIVER_MISMATCH": "The driver's library and kernel module differ. Restart the machine.",
    "UNSUPPORTED_PTX_VERSION": UPDATE,
    "JIT_COMPILER_NOT_FOUND": _NO_COMPILER,
    "JIT_COMPILATION_DISABLED": "Ferrule's kernels are PTX. Unset CUDA_DISABLE_PTX_JIT.",
    "INVALID_PTX": f"The compiled kernels are damaged. {_REINSTALL}",
    "NOT_FOUND": f"The compiled kernels do not match their sources. {_REINSTALL}",
}
_STICKY = (
    *("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "ILLEGAL_INSTRUCTION"),
    *("INVALID_PC", "HARDWARE_STACK_ERROR", "ASSERT", "LAUNCH_FAILED", "LAUNCH_TIMEOUT"),
    *("ECC_UNCORRECTABLE", "CONTAINED", "EXTERNAL_DEVICE", "MPS_CLIENT_TERMINATED"),
    "CONTEXT_IS_DESTROYED",
)
"""After one of these, every call on the context fails."""


def call(function: str, *arguments: object, doing: str) -> Any:
    """Gives the function's one result, if it has one, or a tuple of its several."""
    try:
        reply = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # The bindings raise this for what the driver does not export.
        raise BackendError(
            f"The NVIDIA driver is too old for {function} ({error}). {UPDATE} Before release 580, "
            'also run: pip install "cuda-bindings<13".'
        ) from None
    if reply[0]:
        raise _failure(function, reply[0].name, doing)
    return reply[1] if len(reply) == 2 else reply[1:]


def attempt(function: str, *arguments: object) -> bool:
    """For giving things back, which must go on even when the device is lost."""
    return not getattr(driver, function)(*arguments)[0]


def _failure(function: str, status: str, doing: str) -> BackendError:
    name = status.removeprefix("CUDA_ERROR_")
    if name == "OUT_OF_MEMORY":
        return OutOfMemoryError(
            f"CUDA ran out of memory while {doing}. nvidia-smi shows what else is using the GPU."
        )
    problem = f"{function} gave {status} while {doing}."
    if name == "LAUNCH_TIMEOUT":
        problem += " A GPU that drives a display limits each kernel: use a smaller prefill_chunk."
    if name in _STICKY:
        return DeviceLostError(f"{problem} CUDA may not work again until the process restarts.")
    return BackendError(f"{problem} {_CURES.get(name, '')}".rstrip())
