"""An open Vulkan device, as kernelkit sees it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ferrule.kernelkit import Segment, View
from ferrule.kernelkit.stream import STAGING_BYTES
from ferrule_vulkan.api import Handle, ffi, lib
from ferrule_vulkan.commands import Submission
from ferrule_vulkan.context import Context
from ferrule_vulkan.features import Features
from ferrule_vulkan.memory import Allocation, Mapped
from ferrule_vulkan.pipelines import Pipelines
from ferrule_vulkan.recording import FAULT_BYTES, FAULT_SLOTS, VulkanRecording


class VulkanStream:
    """All that is queued within one `with` is one submission."""

    threads = 128

    def __init__(self, index: int, usable: Callable[[Features], Features], spirv: Path) -> None:
        self._context = context = Context(index, usable)
        self.features = context.features
        try:
            self._submission = Submission(context)
            self._up, self._down = Mapped(context, STAGING_BYTES), Mapped(context, STAGING_BYTES)
            self._faults = Mapped(context, FAULT_SLOTS * FAULT_BYTES)
            self._pipelines = Pipelines(context, spirv)
        except BaseException:
            context.close()
            raise
        self.up, self.down = self._up.bytes.data, self._down.bytes.data
        self._reports = self._faults.bytes.view(np.int32).reshape(FAULT_SLOTS, -1)[:, :3]
        self._reports[:] = 0

    def __enter__(self) -> None:
        self._submission.send()  # What a failure left behind.

    def __exit__(self, *exception: object) -> None:
        self._submission.send()

    def allocate(self, nbytes: int) -> Allocation:
        """A driver may find that the memory does not fit only when it is first used."""
        self._submission.send()
        memory = Allocation(self._context, nbytes)
        self._submission.writes.append(partial(_clear, memory))
        try:
            self._submission.send()
        except BaseException:  # Or every later call would try it again.
            self._submission.writes.clear()
            raise
        return memory

    def upload(self, memory: Allocation, offset: int, nbytes: int, place: int) -> None:
        self._submission.writes.append(partial(_copy, self._up, memory, (place, offset, nbytes)))

    def download(self, memory: Allocation, offset: int, nbytes: int, place: int) -> None:
        self._submission.reads.append(partial(_copy, memory, self._down, (offset, place, nbytes)))

    def record(
        self, segment: Segment, find: Callable[[View], Allocation], table: Allocation
    ) -> VulkanRecording:
        device = self._context, self._submission, self._pipelines, self._faults
        made = VulkanRecording(*device, segment, find, table)
        self._pipelines.save()
        return made

    def wait(self) -> tuple[int, int] | None:
        self._submission.send()
        self._context.wait()
        if not self._reports.any():
            return None
        _, index, bound = self._reports[self._reports[:, 0].argmax()].tolist()
        self._reports[:] = 0
        return index, bound

    def free_memory(self) -> int | None:
        return self._context.adapter.free_memory()

    def close(self) -> None:
        self._context.close()


def _clear(memory: Allocation, commands: Handle) -> None:
    lib.vkCmdFillBuffer(commands, memory.handle, 0, memory.nbytes, 0)


def _copy(
    source: Allocation, target: Allocation, region: tuple[int, ...], commands: Handle
) -> None:
    """`region` is where it starts in each, and its length."""
    lib.vkCmdCopyBuffer(commands, source.handle, target.handle, 1, ffi.new("VkBufferCopy*", region))
