"""Which devices are listed, what is said of the rest, and what the runtime leaves behind."""

import contextlib
import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from ferrule import BackendError
from ferrule_sycl import adapters, api, system
from ferrule_sycl.backend import SyclBackend
from ferrule_sycl.limits import Limits
from tests.kernelkit.gpu_checks import opened


def printed(script, **environment):
    """The runtime looks for drivers once, so each of these has a process."""
    clean = {name: x for name, x in os.environ.items() if not name.startswith("OCL_ICD")}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=clean | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return " ".join(done.stdout.split())


def gpu(name, driver="level_zero", **changes):
    facts = {
        "name": name,
        "backend": SimpleNamespace(name=driver),
        "sub_group_sizes": [8, 16, 32],
        "max_work_group_size": 1024,
        "local_mem_size": 64 << 10,
        "is_gpu": True,
        "has_aspect_usm_device_allocations": True,
        "has_aspect_usm_host_allocations": True,
    }
    return SimpleNamespace(**facts | changes)


def test_the_cpu_device_is_software():
    info = SyclBackend().devices()[-1]
    assert info.software and not info.priority and info.name.endswith("(OpenCL)")
    assert not api.is_integrated(adapters.adapters()[-1].device)


def test_free_memory_is_known_only_where_the_runtime_tells(monkeypatch):
    with contextlib.closing(opened("sycl")) as device:
        assert device.free_memory() is None
        monkeypatch.setattr(adapters.Adapter, "over_opencl", False)
        assert device.free_memory() is None
        monkeypatch.setattr("dpctl.utils.intel_device_info", lambda device: {"free_memory": 5})
        assert device.free_memory() == 5


def test_threads_may_be_first_to_use_the_runtime_together():
    script = """
        import faulthandler, os
        from concurrent.futures import ThreadPoolExecutor
        from ferrule_sycl.adapters import Adapter, adapters
        faulthandler.dump_traceback_later(30, exit=True)
        Adapter.over_opencl = False
        with ThreadPoolExecutor(4) as pool:
            found = set(pool.map(lambda _: adapters()[-1], range(4)))
            free = set(pool.map(Adapter.free_memory, [*found] * 4))
        print(len(found), free, os.environ.get("OCL_ICD_FILENAMES"))
    """
    assert printed(script) == "1 {None} None"


def test_a_device_has_a_context_to_itself():
    adapter = adapters.adapters()[-1]
    assert adapter.context is adapter.context != adapter.device.sycl_platform.default_context


def test_the_best_device_comes_first_and_each_only_once(monkeypatch):
    monkeypatch.setattr(api, "is_integrated", lambda device: device.name == "Iris")
    cpu = gpu("Xeon", "opencl", is_gpu=False)
    found = adapters.choose([cpu, gpu("Arc", "opencl"), gpu("Iris", "opencl"), gpu("Arc")])
    assert [(x.index, x.name, x.priority, x.software) for x in found] == [
        (0, "Arc (Level Zero)", 2, False),
        (1, "Iris (OpenCL)", 1, False),
        (2, "Xeon (OpenCL)", 0, True),
    ]


@pytest.mark.parametrize(
    ("devices", "cause"),
    [
        ([], "There is no SYCL device. For an Intel GPU, install"),
        ([gpu("Other", "cuda")], "Other is driven by cuda"),
        ([gpu("Wide", sub_group_sizes=[32, 64])], "Wide has no sub-groups of 16"),
        ([gpu("Small", local_mem_size=8192)], "Small has under 16 KiB of local memory"),
    ],
)
def test_an_unsuitable_device_is_explained(devices, cause):
    with pytest.raises(BackendError, match=cause):
        adapters.choose(devices)


@pytest.mark.parametrize(("limit", "threads"), [(16, 16), (48, 32), (128, 128), (8192, 128)])
def test_work_groups_fit_the_device(limit, threads):
    assert Limits(limit, 1 << 16, 8, gpu=True).threads == threads


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        ("sys.modules['dpctl'] = None", "The dpctl package is missing."),
        ("packages.library = lambda *_: None", "has no unified shared memory (USM)."),  # PoCL.
    ],
    ids=["no-dpctl", "no-driver"],
)
def test_the_devices_command_gives_the_cause_and_the_cure(obstacle, cause):
    said = printed(f"""
        import sys
        from ferrule import cli
        from ferrule_sycl import packages
        {obstacle}
        sys.argv[1:] = ["devices"]
        cli.main()
    """).partition("sycl is unavailable.")[2]
    assert cause in said and 'pip install ".[sycl]"' in said


def test_only_an_intel_gpu_is_worth_asking_for(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_DRM", tmp_path)
    monkeypatch.setattr(system, "_WSL", tmp_path / "dxg")
    (vendor := tmp_path / "renderD128/device/vendor").parent.mkdir(parents=True)
    for number, worth in (("0x8086", True), ("0x1002", False)):
        vendor.write_text(f"{number}\n", encoding="ascii")
        assert SyclBackend().worth_asking() == worth
    (tmp_path / "dxg").touch()
    assert SyclBackend().worth_asking()


def test_asking_that_imports_nothing_heavy():
    script = """
        import sys, ferrule_sycl
        ferrule_sycl.ferrule_backend().worth_asking()
        print({"dpctl", "ferrule.kernelkit"} & sys.modules.keys())
    """
    assert printed(script) == "set()"


@pytest.mark.parametrize(
    ("order", "environment"),
    [(("sycl", "opencl"), {}), (("opencl", "sycl"), {"OCL_ICD_FILENAMES": "libabsent.so"})],
    ids=["sycl-first", "opencl-first"],
)
def test_it_shares_a_process_with_opencl_and_changes_no_setting(order, environment):
    script = f"""
        import locale, os
        from ferrule import ir, runtime
        settings = lambda: (dict(os.environ), locale.setlocale(locale.LC_ALL), locale.getencoding())
        x = ir.input("x", [2])
        for name in {order * 2}:
            before = settings()
            print(runtime.compile(ir.Graph({{"y": x + x}}), name, strict=True)(x=[1, 2])["y"])
            assert name != "sycl" or settings() == before
    """
    assert printed(script, **environment) == " ".join(["[2. 4.]"] * 4)
