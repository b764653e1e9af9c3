"""Command buffers, and the submissions that they go out in."""

from __future__ import annotations

from collections.abc import Callable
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
_BETWEEN_ALL = _barrier(
    vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
    vk.VK_ACCESS_MEMORY_WRITE_BIT,
    vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | vk.VK_PIPELINE_STAGE_HOST_BIT,
    vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT,
)
_BEGIN = ffi.new("VkCommandBufferBeginInfo*", vk.VkCommandBufferBeginInfo())


class Commands:
    """A command buffer, with a pool of its own so that any thread may drop it."""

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
        lib.vkCmdPipelineBarrier(self.handle, *_BETWEEN_ALL)
        check(lib.vkEndCommandBuffer(self.handle), "recording commands")
        return self.handle


class Submission:
    """Gathers writes, then one run, then reads, so that a step costs one submission. A transfer is
    a function that records it, and that keeps its memory alive until then."""

    def __init__(self, context: Context) -> None:
        self.writes: list[Callable[[Handle], None]] = []
        self.run: Commands | None = None
        self.reads: list[Callable[[Handle], None]] = []
        self._context = context
        self._before, self._after = Commands(context), Commands(context)

    def send(self) -> None:
        """If it fails, the transfers are kept for the next try, and the run is dropped."""
        run, self.run = self.run, None
        if not (self.writes or run or self.reads):
            return
        self._context.wait()
        handles = [run.handle] if run else []
        if self.writes:
            handle = self._before.begin()
            for index, write in enumerate(self.writes):
                if index:  # Writes may overlap, and have no order without it.
                    lib.vkCmdPipelineBarrier(handle, *_BETWEEN_ALL)
                write(handle)
            handles.insert(0, self._before.end())
        if self.reads:
            handle = self._after.begin()
            for read in self.reads:
                read(handle)
            handles.append(self._after.end())
        self._context.submit(handles)
        self.writes, self.reads = [], []
