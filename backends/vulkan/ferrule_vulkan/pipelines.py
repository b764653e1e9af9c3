"""Specializes shaders into pipelines, once each, and keeps the driver's work between starts."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ferrule.kernelkit import Launch
from ferrule.kernelkit.cache import BinaryCache
from ferrule.plugin import BackendError
from ferrule_vulkan.api import NULL, Handle, at, ffi, lib, made, vk
from ferrule_vulkan.context import Context
from ferrule_vulkan.glsl import Shader, uses_subgroups

STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT

_FULL_SUBGROUPS = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
_PUSH_BYTES = 128
"""What every device allows."""
_LARGEST_CACHE = 64 << 20
"""A driver's cache only grows. Past this it starts afresh, with what is still in use."""


@dataclass(frozen=True)
class Pipeline:
    handle: Handle
    layout: Handle
    set_layout: Handle


class Pipelines:
    def __init__(self, context: Context, folder: Path) -> None:
        self._context = context
        self._folder = folder
        self._made: dict[tuple[Shader, tuple[int, ...]], Pipeline] = {}
        self._layouts: dict[tuple[int, ...], tuple[Handle, Handle]] = {}
        self._modules: dict[Shader, Handle] = {}
        self._disk = BinaryCache("vulkan")
        stored = self._disk.load(context.adapter.identity) or b""
        stored = stored if len(stored) <= _LARGEST_CACHE else b""
        data = ffi.from_buffer(stored)
        info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(stored), pInitialData=data)
        self._cache = context.create(self, "PipelineCache", info)
        self._saved_bytes = len(stored)

    def get(self, launch: Launch, windows: tuple[int, ...]) -> Pipeline:
        """`windows` counts the descriptors of each of the launch's buffers."""
        features, adapter = self._context.features, self._context.adapter
        subgroups = features.subgroup > 0 and uses_subgroups(launch.kernel)
        shader = Shader(launch.kernel, subgroups, wide=max(windows) > 1)
        own = cast("list[int]", launch.given("Constant"))
        constants = (launch.threads, features.window // 4, *own, *windows * shader.wide)
        if (shader, constants) not in self._made:
            if shader.wide and 1 + sum(windows) > adapter.most_descriptors:
                raise BackendError(
                    f"{adapter.name} cannot bind the tensors of {launch.node} to one shader, in "
                    f"descriptors of {features.window:,} bytes. Use a smaller context or chunk."
                )
            self._made[shader, constants] = self._make(shader, constants, *self._layout(windows))
        return self._made[shader, constants]

    def save(self) -> None:
        device, size = self._context.device, ffi.new("size_t*")
        failed = lib.vkGetPipelineCacheData(device, self._cache, size, NULL)
        if not failed and size[0] != self._saved_bytes:
            data = ffi.new("char[]", size[0])
            if lib.vkGetPipelineCacheData(device, self._cache, size, data) == vk.VK_SUCCESS:
                self._disk.save(self._context.adapter.identity, ffi.buffer(data, size[0])[:])
                self._saved_bytes = size[0]

    def _layout(self, windows: tuple[int, ...]) -> tuple[Handle, Handle]:
        if windows not in self._layouts:
            bindings = [
                vk.VkDescriptorSetLayoutBinding(binding, STORAGE, count, COMPUTE)
                for binding, count in enumerate((1, *windows))
            ]
            info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
            set_layout = self._context.create(self, "DescriptorSetLayout", info)
            push = vk.VkPushConstantRange(COMPUTE, 0, _PUSH_BYTES)
            info = vk.VkPipelineLayoutCreateInfo(
                pSetLayouts=[set_layout], pPushConstantRanges=[push]
            )
            self._layouts[windows] = self._context.create(self, "PipelineLayout", info), set_layout
        return self._layouts[windows]

    def _module(self, shader: Shader) -> Handle:
        if shader not in self._modules:
            code = (self._folder / shader.file_name).read_bytes()
            info = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
            self._modules[shader] = self._context.create(self, "ShaderModule", info)
        return self._modules[shader]

    def _make(
        self, shader: Shader, constants: tuple[int, ...], layout: Handle, set_layout: Handle
    ) -> Pipeline:
        specialization = vk.VkSpecializationInfo(
            pMapEntries=[vk.VkSpecializationMapEntry(i, 4 * i, 4) for i in range(len(constants))],
            dataSize=4 * len(constants),
            pData=ffi.new("uint32_t[]", constants),
        )
        features = self._context.features
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
            requiredSubgroupSize=features.subgroup
        )
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size if shader.subgroups and features.pinned else None,
            flags=_FULL_SUBGROUPS * shader.subgroups,
            stage=COMPUTE,
            module=self._module(shader),
            pName="main",
            pSpecializationInfo=specialization,
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=layout)
        arguments = self._context.device, self._cache, 1, at(info), NULL
        doing = f"compiling {shader.file_name}"
        handle = made("VkPipeline", lib.vkCreateComputePipelines, *arguments, doing=doing)
        return Pipeline(
            self._context.adopt(self, handle, lib.vkDestroyPipeline), layout, set_layout
        )
