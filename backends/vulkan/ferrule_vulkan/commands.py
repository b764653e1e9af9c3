"""A command buffer, with a pool of its own so that any thread may drop it."""

from __future__ import annotations

from typing import Any

from ferrule_vulkan.api import NULL, Handle, at, check, ffi, lib, made, vk
from ferrule_vulkan.context import Context


def _barrier(before: int, written: int, after: int, accessed: int) -> tuple[Any, ...]:
    memory = vk.VkMemoryBarrier(srcAccessMask=written, dstAccessMask=accessed)
    return before, after, 0, 1, ffi.new("VkMemoryBarrier*", memory), 0, NULL, 0, NULL


BETWEEN_SHADERS = _barrier(
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_WRITE_BIT,
    vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
    vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)
BETWEEN_ALL = _barrier(
    vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
    vk.VK_ACCESS_MEMORY_WRITE_BIT,
    vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | vk.VK_PIPELINE_STAGE_HOST_BIT,
    vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT,
)
_BEGIN = ffi.new("VkCommandBufferBeginInfo*", vk.VkCommandBufferBeginInfo())


class Commands:
    def __init__(self, context: Context) -> None:
        self._device = context.device
        family = vk.VkCommandPoolCreateInfo(queueFamilyIndex=context.adapter.family)
        self._pool = context.create(self, "CommandPool", family)
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        self.handle = made("VkCommandBuffer", lib.vkAllocateCommandBuffers, self._device, at(info))

    def begin(self) -> Handle:
        check(lib.vkResetCommandPool(self._device, self._pool, 0), "recording commands")
        check(lib.vkBeginCommandBuffer(self.handle, _BEGIN), "recording commands")
        return self.handle

    def end(self) -> Handle:
        """Whatever follows, on the device or the host, sees all that these commands wrote."""
        lib.vkCmdPipelineBarrier(self.handle, *BETWEEN_ALL)
        check(lib.vkEndCommandBuffer(self.handle), "recording commands")
        return self.handle
