"""A Vulkan buffer with memory of its own."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Array
from ferrule.plugin import OutOfMemoryError
from ferrule_vulkan.api import NULL, at, check, ffi, lib, made, vk
from ferrule_vulkan.context import Context

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_MAPPED = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


def padded(nbytes: int) -> int:
    """Shaders read 16 bytes at a time, and Vulkan has no empty buffers."""
    return max(nbytes + -nbytes % 16, 16)


class Allocation:
    def __init__(self, context: Context, nbytes: int, choices: tuple[int, ...] = (_LOCAL,)) -> None:
        """`choices` are memory properties, best first. Vulkan promises a type with the last."""
        adapter, device = context.adapter, context.device
        if nbytes > adapter.largest_buffer:
            raise OutOfMemoryError(
                f"Cannot allocate {nbytes:,} bytes on {adapter.name}: one buffer there holds at "
                f"most {adapter.largest_buffer:,}."
            )
        self.nbytes, doing = padded(nbytes), f"allocating {nbytes:,} bytes"
        description = vk.VkBufferCreateInfo(size=self.nbytes, usage=_USAGE)
        self.handle = context.create(self, "Buffer", description, doing)
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device, self.handle, needs)
        kind = next(
            index
            for wanted in choices
            for index, flags in enumerate(adapter.memory_types)
            if needs.memoryTypeBits >> index & 1 and flags & wanted == wanted
        )
        info = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
        memory = made("VkDeviceMemory", lib.vkAllocateMemory, device, at(info), NULL, doing=doing)
        self._memory = context.adopt(self, memory, lib.vkFreeMemory)
        check(lib.vkBindBufferMemory(device, self.handle, memory, 0), doing)


class Mapped(Allocation):
    """Host memory that the device can reach. Reading it is many times faster if it is cached."""

    def __init__(self, context: Context, nbytes: int) -> None:
        super().__init__(context, nbytes, (_MAPPED | _CACHED, _MAPPED))
        address = made("void*", lib.vkMapMemory, context.device, self._memory, 0, self.nbytes, 0)
        self.bytes: Array = np.frombuffer(ffi.buffer(address, self.nbytes), np.uint8)
