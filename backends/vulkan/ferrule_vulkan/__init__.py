"""Ferrule's Vulkan backend: kernelkit's launcher and long tail, and shaders for the hot ops."""

from ferrule.plugin import Backend, hookimpl
from ferrule_vulkan.backend import VulkanBackend


@hookimpl
def ferrule_backend() -> Backend:
    return VulkanBackend()
