"""Failed allocations, lost devices and bad indices. The validation layer also reports leaks."""

import gc
import itertools
import os

import numpy as np
import pytest
import vulkan as vk

import ferrule
from ferrule import runtime
from ferrule.engine.cache import PAGES
from ferrule.plugin import DeviceOptions
from ferrule_vulkan.backend import VulkanBackend
from tests.models.tiny import random_ids, write_llama

FULL = vk.VK_ERROR_OUT_OF_DEVICE_MEMORY


@pytest.fixture
def path(tmp_path):
    return write_llama(tmp_path / "model.gguf", layers=1, text=False)


def assert_nothing_is_left(spy):
    counts = spy.counts()
    assert spy.allocations() == 0
    assert counts["vkCreateComputePipelines"] == counts["vkDestroyPipeline"]
    for kind in ("Instance", "Device", "Buffer", "CommandPool", "DescriptorPool", "ShaderModule"):
        assert counts[f"vkCreate{kind}"] == counts[f"vkDestroy{kind}"], kind


@pytest.mark.parametrize(
    "function", ["vkAllocateMemory", "vkCreateDevice", "vkCreateDescriptorPool", "vkQueueSubmit"]
)
def test_any_call_may_run_out_of_memory(spy, path, function):
    for n in itertools.count():
        spy.fault = function, n, FULL
        try:
            with runtime.load(path, "vulkan") as model:
                model.logits([1])
        except ferrule.OutOfMemoryError:
            assert_nothing_is_left(spy)
        else:
            break
    assert n > 0 and spy.fault


def test_a_model_outlives_a_cache_that_cannot_grow(spy, path):
    ids = random_ids(1100)
    with runtime.load(path, "vulkan") as model:
        start = model.logits(ids[:128])
        held, spy.fault = spy.allocations(), ("vkAllocateMemory", 1, FULL)
        with pytest.raises(ferrule.OutOfMemoryError, match="context"):
            model._engine.scheduler.grow(PAGES.name, 64)
        assert spy.allocations() == held
        np.testing.assert_array_equal(model.logits(ids)[:128], start)


def test_an_idle_plan_does_not_keep_the_cache_that_was_outgrown(spy, path):
    with runtime.load(path, "vulkan") as model:
        model.logits([1]), model.logits([1] * 128)
        held = spy.allocations()
        model.logits([1] * 1152)
        assert spy.allocations() == held


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkQueueWaitIdle"])
def test_a_lost_device(spy, path, function):
    with runtime.load(path, "vulkan") as model:
        model.logits([1])
        spy.fault = function, 0, vk.VK_ERROR_DEVICE_LOST
        for _ in range(2):
            with pytest.raises(ferrule.DeviceLostError):
                model.logits([1])
    assert_nothing_is_left(spy)


def test_memory_that_fails_at_its_first_use_is_given_up(spy):
    backend = VulkanBackend()
    device = backend.open(backend.devices()[0], DeviceOptions())
    held, spy.fault = spy.allocations(), ("vkQueueSubmit", 0, FULL)
    with pytest.raises(ferrule.OutOfMemoryError):
        device.allocate(64)
    gc.collect()
    assert spy.allocations() == held
    device.close()


def test_a_device_that_is_dropped_or_closed_first(spy):
    backend, data = VulkanBackend(), np.zeros(4, np.uint8)
    for close in (False, True):
        device = backend.open(backend.devices()[0], DeviceOptions())
        buffer = device.allocate(4)
        buffer.write(0, data)
        if close:
            device.close()
            for use in (buffer.read, buffer.write):
                with pytest.raises(ferrule.BackendError, match="closed"):
                    use(0, data)
            del use
        del device, buffer
        gc.collect()
        assert_nothing_is_left(spy)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_device_alone(spy, path):
    with runtime.load(path, "vulkan") as model:
        expected = model.logits([1])
        if not (child := os.fork()):
            spy.calls.clear()
            model._engine.scheduler.close()
            os._exit(len(spy.calls))
        assert os.waitpid(child, 0)[1] == 0
        np.testing.assert_array_equal(model.logits([1]), expected)
