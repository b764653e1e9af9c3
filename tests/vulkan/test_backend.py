"""Finding the device, explaining its absence, building shaders and caching pipelines."""

import contextlib
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from ferrule import BackendError, ir
from ferrule.scheduler.registry import Registry
from ferrule_cpu.backend import CpuBackend
from ferrule_vulkan import adapters
from ferrule_vulkan.api import ffi, lib
from ferrule_vulkan.backend import VulkanBackend
from ferrule_vulkan.build import build
from ferrule_vulkan.glsl import every_shader, needs_cores
from tests.kernelkit.gpu_checks import opened
from tests.plugin.fakes import entry
from tests.vulkan.setups import CONDA, DEBIAN

pytestmark = pytest.mark.usefixtures("lavapipe")


def test_auto_never_picks_lavapipe():
    registry = Registry(map(entry, (CpuBackend(), VulkanBackend())))
    assert registry.select("vulkan").software
    assert registry.select("auto").id == "cpu:0"


def test_no_driver(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    with pytest.raises(BackendError, match=r"no device. Install your GPU's Vulkan driver"):
        VulkanBackend().devices()


def test_a_device_that_is_too_small(monkeypatch):
    monkeypatch.setitem(adapters._NEEDED, "maxComputeSharedMemorySize", 1 << 20)
    with pytest.raises(BackendError, match=r"llvmpipe.*maxComputeSharedMemorySize of 32768"):
        VulkanBackend().devices()


@pytest.mark.parametrize(("usage", "free"), [(300, 700), (1001, 0)])
def test_free_memory_is_what_is_left_of_the_budget(spy, monkeypatch, usage, free):
    def answer(handle, chain):
        lib.vkGetPhysicalDeviceMemoryProperties(handle, ffi.addressof(chain, "memoryProperties"))
        budget = ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT*", chain.pNext)
        budget.heapBudget[0], budget.heapUsage[0] = 1000, usage

    spy.vkGetPhysicalDeviceMemoryProperties2 = answer
    with contextlib.closing(opened("vulkan")) as device:
        monkeypatch.setattr(adapters, "_has_extension", lambda handle, name: True)
        assert device.free_memory() == free
        monkeypatch.setattr(adapters, "_has_extension", lambda handle, name: False)
        assert device.free_memory() is None


def test_no_shaders(tmp_path):
    with pytest.raises(BackendError, match=r"no glslc.*shaderc.*reinstall"):
        VulkanBackend(spirv=tmp_path).devices()


@pytest.mark.parametrize(
    ("error", "cure"), [("ImportError", 'pip install ".[vulkan]"'), ("OSError", "libvulkan1")]
)
def test_no_bindings_or_no_loader(monkeypatch, tmp_path, error, cure):
    (tmp_path / "vulkan.py").write_text(f"raise {error}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    shown = subprocess.check_output([sys.executable, "-m", "ferrule", "devices"], text=True)
    assert "cpu:0" in shown and cure in " ".join(shown.split())


def test_an_old_glslc_builds_all_but_the_cooperative_shaders(tmp_path):
    build(DEBIAN / "bin/glslc", tmp_path)
    baseline = {shader.file_name for shader in every_shader() if not needs_cores(shader.kernel)}
    assert {path.name for path in tmp_path.iterdir()} >= baseline
    (tmp_path / "tiled_cores.subgroups.spv").unlink(missing_ok=True)  # Some systems' is newer.
    (info,) = VulkanBackend(lambda found: replace(found, cores=(8, 8, 8)), tmp_path).devices()
    assert "reinstall Ferrule with a newer glslc" in info.name


@pytest.mark.conda
def test_the_installed_shaders_are_valid_and_only_cores_need_small_types():
    for shader in every_shader():
        path = VulkanBackend()._folder() / shader.file_name
        subprocess.run([CONDA / "bin/spirv-val", "--target-env", "vulkan1.2", path], check=True)
        words = subprocess.check_output([CONDA / "bin/spirv-dis", path], text=True).split()
        needs = {words[i + 1] for i, word in enumerate(words) if word == "OpCapability"}
        if not shader.subgroups:
            assert needs == {"Shader"}, shader.file_name
        elif not needs_cores(shader.kernel):
            assert all(need.startswith(("Shader", "GroupNonUniform")) for need in needs)


def test_the_pipeline_cache_is_handed_back_unless_it_is_damaged(
    compile, spy, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sizes, create = [], spy.vkCreatePipelineCache
    spy.vkCreatePipelineCache = lambda *a: sizes.append(a[1].initialDataSize) or create(*a)

    def start():
        y = compile(ir.Graph({"y": ir.constant([1.0]) + 1}))()["y"]
        np.testing.assert_array_equal(y, [2])

    start(), start()
    (stored,) = (tmp_path / "ferrule/kernels/vulkan").iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    start(), start()
    assert sizes == [0, sizes[1], 0, sizes[1]] and sizes[1] > 0
