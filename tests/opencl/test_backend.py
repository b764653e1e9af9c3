"""Which devices are listed, and what is said of the rest."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ferrule import BackendError
from ferrule_opencl.adapters import Adapter
from ferrule_opencl.api import cl
from ferrule_opencl.backend import OpenclBackend
from tests.kernelkit.gpu_checks import opened


def gpu(**changes):
    facts = {
        "name": "GPU ",
        "type": cl.device_type.GPU,
        "platform": SimpleNamespace(name="Maker"),
        "version": "OpenCL 1.2 ",
        "opencl_c_version": "OpenCL C 1.2 ",
        "extensions": "",
        "global_mem_size": 1 << 30,
        "local_mem_size": 32 << 10,
        "max_work_group_size": 256,
        "max_work_item_sizes": [256] * 3,
        "max_compute_units": 8,
        "single_fp_config": cl.device_fp_config.INF_NAN,
        **dict.fromkeys(["available", "compiler_available", "endian_little"], 1),
        "host_unified_memory": 1,
    }
    return SimpleNamespace(**facts | changes)


@pytest.fixture
def listed(monkeypatch):
    def listed(*devices):
        def broken():
            raise cl.LogicError("no hardware")

        platforms = [SimpleNamespace(name="Idle", get_devices=broken)]
        platforms.append(SimpleNamespace(name="Maker", get_devices=lambda: devices))
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        features = []
        return OpenclBackend(lambda x: features.append(x) or x).devices(), features

    return listed


def test_only_amds_driver_tells_what_is_free():
    def free(**facts):
        return Adapter(gpu(**facts), "GPU", 2, None).free_memory()

    amd = "cl_khr_fp16 cl_amd_device_attribute_query"
    assert free(extensions=amd, global_free_memory_amd=[3000, 1000]) == 3000 * 1024
    assert free(extensions=amd, global_free_memory_amd=[1 << 30]) == gpu().global_mem_size
    assert free(extensions=amd, global_free_memory_amd=[]) is None
    with contextlib.closing(opened("opencl")) as device:
        assert device.free_memory() is None


def test_pocl_is_a_software_device():
    info = OpenclBackend().devices()[0]
    assert info.software and not info.priority and "Portable Computing Language" in info.name


def test_the_best_device_comes_first(listed):
    cpu, discrete = gpu(type=cl.device_type.CPU), gpu(host_unified_memory=0)
    infos, _ = listed(cpu, gpu(), gpu(available=0), discrete)
    assert [(x.priority, x.software) for x in infos] == [(2, False), (1, False), (0, True)]


@pytest.mark.parametrize(
    ("changes", "flaw"),
    [
        ({"version": "OpenCL 1.1 Mesa 22.3"}, "has OpenCL 1.1 Mesa 22.3, and 1.2 is needed"),
        ({"compiler_available": 0}, "has no compiler"),
        ({"max_work_group_size": 15}, "has work groups of under 16"),
        ({"local_mem_size": 1024}, "has under 16,384 bytes of local memory"),
    ],
)
def test_an_unsuitable_device_is_explained(listed, changes, flaw):
    with pytest.raises(BackendError, match=f"Idle says: no hardware. GPU {flaw}.*Install"):
        listed(gpu(**changes))


@pytest.mark.parametrize(
    ("changes", "threads"),
    [
        ({}, 128),
        ({"max_work_group_size": 96}, 64),
        ({"max_work_item_sizes": [32, 1, 1]}, 32),
        ({"local_mem_size": 16384}, 64),
    ],
)
def test_work_groups_keep_to_the_limits(listed, changes, threads):
    assert listed(gpu(**changes))[1][0].threads == threads


@pytest.mark.parametrize(
    ("changes", "variants"),
    [
        ({"extensions": "cl_khr_subgroups cl_khr_integer_dot_product"}, "baseline kernels"),
        ({"extensions": "cl_intel_subgroups  cl_khr_fp16"}, "sub-groups, fp16"),
        ({"extensions": "cl_khr_subgroups", "opencl_c_version": "OpenCL C 2.0"}, "sub-groups"),
        ({"extensions": "cl_khr_integer_dot_product", "version": "OpenCL 3.0 x"}, "integer dots"),
    ],
)
def test_a_variant_needs_its_extension_and_its_language(listed, changes, variants):
    assert listed(gpu(**changes))[0][0].name == f"GPU, Maker ({variants})"


def test_a_gpu_that_is_passed_over_for_a_cpu_is_explained(listed, caplog):
    (info,), _ = listed(gpu(name="Old", version="OpenCL 1.1"), gpu(type=cl.device_type.CPU))
    assert info.software and "Old has OpenCL 1.1, and 1.2 is needed" in caplog.text


def test_the_user_can_ask_for_the_baseline(listed, monkeypatch):
    monkeypatch.setenv("FERRULE_OPENCL_BASELINE", "32")
    (info,), (features,) = listed(gpu(extensions="cl_intel_subgroups cl_khr_fp16"))
    assert info.name.endswith("(baseline kernels)") and features.threads == 32
    monkeypatch.setenv("FERRULE_OPENCL_BASELINE", "1")
    with pytest.raises(BackendError, match=r"is '1'\. It takes 16, 32"):
        listed(gpu())


def test_no_driver_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    shown = subprocess.check_output([sys.executable, "-m", "ferrule", "devices", "--json"])
    assert "no OpenCL driver" in (why := json.loads(shown)["unavailable"]["opencl"])
    assert "pocl-opencl-icd" in why


def test_no_bindings_are_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delitem(sys.modules, "ferrule_opencl.api")
    with pytest.raises(BackendError, match=r'pip install "\.\[opencl\]"'):
        OpenclBackend().devices()


def test_auto_loads_no_driver_where_there_is_no_gpu():
    script = """if True:
        import sys, ferrule.system as system, ferrule.scheduler.registry as registry
        system._GPU_FILES = ()
        registry.installed().select("auto")
        assert "ferrule_opencl" in sys.modules and not {"pyopencl", "vulkan"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], check=True)
