"""A segment as one command buffer. Run-time lengths reach it through two small tables on the
device: the extents, which shaders read, and a grid for each launch whose size follows them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ferrule.kernelkit import Launch, Segment, View
from ferrule.plugin import BackendError
from ferrule_vulkan.api import NULL, Handle, at, check, ffi, lib, vk
from ferrule_vulkan.commands import BETWEEN_SHADERS, Commands, Submission
from ferrule_vulkan.context import Context
from ferrule_vulkan.glsl import BUFFERS
from ferrule_vulkan.memory import Allocation, padded
from ferrule_vulkan.pipelines import COMPUTE, STORAGE, Pipeline, Pipelines

FAULT_BYTES = 256
FAULT_SLOTS = 64
"""Launches that run together report to different slots."""

_LONGEST_AXIS = 65535
_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE

Descriptor = tuple[Handle, int, int]
"""A buffer, an offset and a length."""


class VulkanRecording:
    def __init__(
        self,
        context: Context,
        submission: Submission,
        pipelines: Pipelines,
        faults: Allocation,
        segment: Segment,
        find: Callable[[View], Allocation],
        table: Allocation,
    ) -> None:
        self._context = context
        self._submission = submission
        self._faults = faults
        self._segment = segment
        self._launches = segment.launches
        # A launch for at most one token is not worth an indirect dispatch.
        varying = (x.groups for x in self._launches if x.groups.dim and x.groups.dim.limit > 1)
        self._grids = {size: index for index, size in enumerate(dict.fromkeys(varying))}
        if self._grids:
            self._table = Allocation(context, 12 * len(self._grids))
        bindings = [self._bindings(x, i, find) for i, x in enumerate(self._launches)]
        self._pipelines = [
            pipelines.get(launch, tuple(map(len, windows)))
            for launch, windows in zip(self._launches, bindings, strict=True)
        ]
        self._sets = self._describe(bindings, table)
        self._commands = self._record()

    def resize(self, extents: Sequence[int]) -> None:
        named = {dim.name: extent for dim, extent in zip(self._segment.dims, extents, strict=True)}
        if grids := [n for size in self._grids for n in _grid(size.at(named))]:
            self._submission.writes.append(partial(_update, self._table, grids))

    def replay(self) -> None:
        self._submission.run = self._commands

    def time(self) -> list[tuple[float, float]]:
        """Launches run one at a time here, with a timestamp after each."""
        adapter, count = self._context.adapter, len(self._launches) + 1
        if not adapter.timestamp_bits:
            raise BackendError(f"{adapter.name} has no timestamps, so it cannot be traced.")
        commands = self._record(timed=True)
        self._submission.run = commands
        self._submission.send()
        self._context.wait()
        ticks, flags = np.empty(count, np.uint64), vk.VK_QUERY_RESULT_64_BIT
        place = ticks.nbytes, ffi.from_buffer(ticks), 8, flags | vk.VK_QUERY_RESULT_WAIT_BIT
        result = lib.vkGetQueryPoolResults(self._context.device, self._queries, 0, count, *place)
        check(result, "reading timestamps")
        seconds = ((ticks - ticks[0]) & np.uint64(2**adapter.timestamp_bits - 1)) * adapter.tick
        return list(zip(seconds.tolist(), np.diff(seconds).tolist(), strict=False))

    def _bindings(
        self, launch: Launch, index: int, find: Callable[[View], Allocation]
    ) -> list[list[Descriptor]]:
        """Each descriptor covers just its tensor, so a validation layer can check the barriers."""
        window, bindings = self._context.features.window, []
        for view in launch.given(*BUFFERS):
            if not isinstance(view, View):
                slot = index % FAULT_SLOTS * FAULT_BYTES
                bindings.append([(self._faults.handle, slot, FAULT_BYTES)])
                continue
            memory = find(view)
            stop = min(view.offset + padded(view.nbytes), memory.nbytes)
            starts = range(view.offset, stop, window)
            bindings.append([(memory.handle, start, min(window, stop - start)) for start in starts])
        return bindings

    def _describe(
        self, bindings: list[list[list[Descriptor]]], table: Allocation
    ) -> Sequence[Handle]:
        device, extents = self._context.device, [(table.handle, 0, table.nbytes)]
        total = sum(1 + sum(map(len, windows)) for windows in bindings)
        sizes = [vk.VkDescriptorPoolSize(STORAGE, total)]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=len(bindings), pPoolSizes=sizes)
        pool = self._context.create(self, "DescriptorPool", info)
        layouts = [pipeline.set_layout for pipeline in self._pipelines]
        info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=layouts)
        sets: Sequence[Handle] = ffi.new("VkDescriptorSet[]", len(layouts))
        check(lib.vkAllocateDescriptorSets(device, at(info), sets), "allocating descriptors")
        writes = [
            {
                "sType": vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                "dstSet": handle,
                "dstBinding": binding,
                "descriptorCount": len(descriptors),
                "descriptorType": STORAGE,
                "pBufferInfo": ffi.new("VkDescriptorBufferInfo[]", descriptors),
            }
            for handle, windows in zip(sets, bindings, strict=True)
            for binding, descriptors in enumerate((extents, *windows))
        ]
        lib.vkUpdateDescriptorSets(
            device, len(writes), ffi.new("VkWriteDescriptorSet[]", writes), 0, NULL
        )
        return sets

    def _record(self, timed: bool = False) -> Commands:
        commands = Commands(self._context)
        handle, done = commands.begin(), 0
        if timed:
            count = len(self._launches) + 1
            info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
            self._queries = self._context.create(commands, "QueryPool", info)
            lib.vkCmdResetQueryPool(handle, self._queries, 0, count)
        for wave in [[launch] for launch in self._launches] if timed else self._segment.waves:
            if timed:
                self._stamp(handle, done)
            if done:
                lib.vkCmdPipelineBarrier(handle, *BETWEEN_SHADERS)
            for launch in wave:
                self._dispatch(handle, launch, self._pipelines[done], self._sets[done])
                done += 1
        if timed:
            self._stamp(handle, done)
        commands.end()
        return commands

    def _stamp(self, handle: Handle, index: int) -> None:
        lib.vkCmdWriteTimestamp(handle, vk.VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, self._queries, index)

    def _dispatch(self, handle: Handle, launch: Launch, pipeline: Pipeline, set: Handle) -> None:
        scalars = launch.given("uint", "float")
        codes = "".join("f" if isinstance(scalar, float) else "I" for scalar in scalars)
        pushed = struct.pack(codes, *scalars)
        lib.vkCmdBindPipeline(handle, _BIND_POINT, pipeline.handle)
        lib.vkCmdBindDescriptorSets(handle, _BIND_POINT, pipeline.layout, 0, 1, [set], 0, NULL)
        lib.vkCmdPushConstants(handle, pipeline.layout, COMPUTE, 0, len(pushed), pushed)
        if launch.groups in self._grids:
            lib.vkCmdDispatchIndirect(handle, self._table.handle, 12 * self._grids[launch.groups])
        else:
            lib.vkCmdDispatch(handle, *_grid(launch.groups.limit))


def _update(table: Allocation, words: list[int], commands: Handle) -> None:
    lib.vkCmdUpdateBuffer(commands, table.handle, 0, 4 * len(words), ffi.new("uint32_t[]", words))


def _grid(groups: int) -> tuple[int, int, int]:
    """Folds a count that is too long for one axis into two."""
    rows = max(-(-groups // _LONGEST_AXIS), 1)
    return -(-groups // rows), rows, 1
