"""The Vulkan calls, with their failures as Ferrule's errors.

Structures come from the vulkan package's constructors. Calls go straight to its cffi library: the
wrappers cost several times as much, and some that are needed here are missing or wrong.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from ferrule.plugin import BackendError, DeviceLostError, OutOfMemoryError

__all__ = ["NULL", "Handle", "at", "check", "ffi", "lib", "listed", "made", "vk"]

Handle = Any
NULL = ffi.NULL
at = ffi.addressof

_EXHAUSTED = (
    vk.VK_ERROR_OUT_OF_HOST_MEMORY,
    vk.VK_ERROR_OUT_OF_DEVICE_MEMORY,
    vk.VK_ERROR_TOO_MANY_OBJECTS,
)


def check(result: int, doing: str) -> None:
    if result >= 0:
        return
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(
            f"The Vulkan device was lost while {doing}. Drivers reset a GPU that is busy for "
            "seconds on end; load the model again, with a smaller prefill_chunk if it recurs."
        )
    if result in _EXHAUSTED:
        raise OutOfMemoryError(f"The Vulkan device ran out of memory while {doing}.")
    raise BackendError(f"Vulkan failed while {doing}: {ffi.string(ffi.cast('VkResult', result))}.")


def made(kind: str, function: Callable[..., int], *arguments: object, doing: str = "") -> Handle:
    """Calls a function whose last parameter receives one handle."""
    handle = ffi.new(f"{kind}*")
    check(function(*arguments, handle), doing or f"making a {kind}")
    return handle[0]


def listed(kind: str, function: Callable[..., int | None], *arguments: object, tag: int = 0) -> Any:
    """Calls a function for a count, and again for that many items, whose sType is `tag`."""
    count = ffi.new("uint32_t*")
    check(function(*arguments, count, NULL) or 0, f"listing each {kind}")
    items = ffi.new(f"{kind}[]", [{"sType": tag}] * count[0] if tag else count[0])
    check(function(*arguments, count, items) or 0, f"listing each {kind}")
    return items
