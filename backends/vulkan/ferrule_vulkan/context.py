"""A logical device, and the lifetime of all that is made on it."""

from __future__ import annotations

from collections.abc import Callable

from ferrule.kernelkit.lifetimes import Owned
from ferrule_vulkan.adapters import CORES_EXTENSION, Adapter, Instance
from ferrule_vulkan.api import NULL, Handle, at, check, ffi, lib, made, vk
from ferrule_vulkan.features import Features


class Context:
    """An object is never destroyed while the device may be using it."""

    def __init__(self, index: int, usable: Callable[[Features], Features]) -> None:
        instance = Instance()
        try:
            self.adapter = instance.adapters()[index]
            self.features = usable(self.adapter.features)
            self.device = _open(self.adapter, self.features)
        except BaseException:
            instance.close()
            raise
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.device, self.adapter.family, 0, queue)
        self._queue = queue[0]
        self._busy = False
        self._owned = Owned()
        self._owned.add(self, _shut, self.device, instance)

    def create(self, owner: object, kind: str, info: object, doing: str = "") -> Handle:
        """Calls vkCreate<kind>."""
        create = getattr(lib, f"vkCreate{kind}")
        handle = made(f"Vk{kind}", create, self.device, at(info), NULL, doing=doing)
        return self.adopt(owner, handle, getattr(lib, f"vkDestroy{kind}"))

    def adopt(self, owner: object, handle: Handle, destroy: Callable[..., None]) -> Handle:
        self._owned.add(owner, self._destroy, destroy, handle)
        return handle

    def submit(self, commands: list[Handle]) -> None:
        """The caller has waited for the last submission."""
        buffers = ffi.new("VkCommandBuffer[]", commands)
        fields = {"commandBufferCount": len(commands), "pCommandBuffers": buffers}
        info = ffi.new("VkSubmitInfo*", {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO, **fields})
        with self._owned.lock:
            try:
                check(lib.vkQueueSubmit(self._queue, 1, info, NULL), "starting work")
            finally:
                self._busy = True

    def wait(self) -> None:
        if self._busy:
            check(self._drain(), "running")

    def close(self) -> None:
        self._owned.close()

    def _drain(self) -> int:
        with self._owned.lock:
            result: int = lib.vkQueueWaitIdle(self._queue)
            self._busy = result < 0
            return result

    def _destroy(self, destroy: Callable[..., None], handle: Handle) -> None:
        if self._busy:
            self._drain()
        destroy(self.device, handle, NULL)


def _shut(device: Handle, instance: Instance) -> None:
    lib.vkDestroyDevice(device, NULL)
    instance.close()


def _open(adapter: Adapter, features: Features) -> Handle:
    """Turns on only what the chosen shaders need. The baseline ones need no 8- or 16-bit types."""
    chain = None
    if features.subgroup:
        chain = vk.VkPhysicalDeviceVulkan13Features(
            computeFullSubgroups=True, subgroupSizeControl=True
        )
    if features.cores:
        chain = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(pNext=chain, cooperativeMatrix=True)
        chain = vk.VkPhysicalDeviceVulkan12Features(
            pNext=chain,
            shaderFloat16=True,
            vulkanMemoryModel=True,
            vulkanMemoryModelDeviceScope=True,
        )
    queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=adapter.family, pQueuePriorities=[1.0])
    info = vk.VkDeviceCreateInfo(
        pNext=chain,
        pQueueCreateInfos=[queue],
        ppEnabledExtensionNames=[CORES_EXTENSION] if features.cores else None,
        pEnabledFeatures=vk.VkPhysicalDeviceFeatures(
            shaderStorageBufferArrayDynamicIndexing=adapter.most_descriptors > 0
        ),
    )
    doing = f"opening {adapter.name}"
    return made("VkDevice", lib.vkCreateDevice, adapter.handle, at(info), NULL, doing=doing)
