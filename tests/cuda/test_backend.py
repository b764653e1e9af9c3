"""Finding GPUs, explaining their absence, sharing them, moving bytes and caching modules."""

import contextlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver

from ferrule import BackendError, ir, runtime
from ferrule.kernelkit.cache import BinaryCache
from ferrule.plugin import DeviceOptions
from ferrule.scheduler import CompiledGraph
from ferrule.scheduler.registry import Registry
from ferrule_cpu.backend import CpuBackend
from ferrule_cuda import stream
from ferrule_cuda.backend import CudaBackend
from tests.kernelkit.gpu_checks import opened, replace_with_less
from tests.models.tiny import write_llama
from tests.plugin.fakes import FakeBackend, entry, schedule

RESULT = driver.CUresult


def add_one(cuda=None):
    graph = ir.Graph({"y": ir.input("x", [2]) + 1})
    with contextlib.closing(schedule(cuda or CudaBackend(), strict=True)) as scheduler:
        np.testing.assert_array_equal(CompiledGraph(graph, scheduler)(x=[1, 2])["y"], [2, 3])


def test_auto_prefers_it_to_another_api_on_the_same_gpu(gpu):
    other = FakeBackend(kinds=({"priority": 2},))
    assert Registry(map(entry, (CpuBackend(), other, CudaBackend()))).select("auto").id == "cuda:0"


def test_no_driver_is_found_out_before_anything_is_imported():
    script = """if True:
        import sys, ferrule.plugin, ferrule_cuda.backend as backend
        backend._LIBRARY, before = "libcuda.so.absent", set(sys.modules)
        try:
            backend.CudaBackend().devices()
        except ferrule.BackendError as error:
            print(error)
        assert set(sys.modules) == before and not {"cuda.bindings", "ferrule.kernelkit"} & before
    """
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "no NVIDIA driver" in shown and "Install release 550 or newer" in shown


def test_no_bindings(gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    with pytest.raises(BackendError, match=r'cuda-bindings.*pip install "\.\[cuda\]"'):
        CudaBackend().devices()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": 12020}, r"too old: it has CUDA 12\.2\. Install NVIDIA's driver 550 or newer"),
        ({"devices": 0}, r"finds no GPU.*CUDA_VISIBLE_DEVICES"),
        ({"capability": 61, "name": "GTX 1080"}, r"sm_75.*GTX 1080 is sm_61\. Use the vulkan"),
    ],
)
def test_what_cannot_be_used(gpu, settings, message):
    gpu.configure(**settings)
    with pytest.raises(BackendError, match=message):
        CudaBackend().devices()


def test_a_driver_that_was_updated_and_not_restarted(gpu):
    gpu.fail("cuInit", RESULT.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)
    with pytest.raises(BackendError, match=r"SYSTEM_DRIVER_MISMATCH.*Restart the machine"):
        CudaBackend().devices()


def test_a_driver_that_lacks_a_function(gpu, monkeypatch):
    monkeypatch.setattr(driver, "cuInit", lambda flags: driver.cuProfilerStart())
    with pytest.raises(BackendError, match=r"too old for cuInit.*not found.*550"):
        CudaBackend().devices()


def test_kernels_that_are_missing_or_stale(gpu, tmp_path):
    with pytest.raises(BackendError, match=r"not built.*NVRTC.*Reinstall"):
        CudaBackend(ptx=tmp_path).devices()
    shutil.copy(CudaBackend()._folder() / "portable.sm_75.ptx", tmp_path)
    with pytest.raises(BackendError, match=r"Cannot read.*portable\.sm_80\.ptx.*Reinstall"):
        add_one(CudaBackend(ptx=tmp_path))
    stale = (tmp_path / "portable.sm_75.ptx").read_text().replace("binary_", "renamed_")
    (tmp_path / "portable.sm_80.ptx").write_text(stale)
    with pytest.raises(BackendError, match=r"binary_128.*do not match their sources.*Reinstall"):
        add_one(CudaBackend(ptx=tmp_path))


@pytest.mark.parametrize(
    ("name", "capability", "cores"),
    [
        ("NVIDIA GeForce GTX 1660 SUPER", 75, False),
        ("NVIDIA GeForce MX450", 75, False),
        ("Quadro T2000 with Max-Q Design", 75, False),
        ("NVIDIA T600", 75, False),
        ("Tesla T4", 75, True),
        ("NVIDIA GeForce RTX 2060", 75, True),
        ("NVIDIA GeForce MX570", 86, True),
        ("NVIDIA GeForce RTX 5090", 120, True),
    ],
)
def test_each_generation_gets_ptx_that_it_can_run(gpu, name, capability, cores):
    gpu.configure(name=name, capability=capability)
    (info,) = CudaBackend().devices()
    assert info.name == f"{name} (sm_{capability}, {'' if cores else 'no '}tensor cores)"
    assert info.memory == gpu.settings.memory and not gpu.live()
    add_one()


def test_a_module_is_linked_once_unless_its_entry_is_damaged_or_stale(gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def links():
        add_one()
        return gpu.take_counts()["cuLinkComplete"]

    assert (links(), links()) == (1, 0)  # Nor are the hot kernels' units touched.
    (stored,) = BinaryCache("cuda").folder.iterdir()
    stored.write_bytes(stored.read_bytes()[:-1])
    assert (links(), links()) == (1, 0)
    gpu.fail("cuModuleLoadData", RESULT.CUDA_ERROR_INVALID_IMAGE)
    assert (links(), links()) == (1, 0)
    for change in ({"version": 13000}, {"capability": 90}):
        gpu.configure(**change)
        assert (links(), links()) == (1, 0)


def test_free_memory_counts_every_user_of_that_gpu(gpu):
    gpu.configure(devices=2, memory=1 << 30)
    with contextlib.ExitStack() as stack:
        one, again, other = (
            stack.enter_context(contextlib.closing(opened(f"cuda:{x}"))) for x in (0, 0, 1)
        )
        buffer = again.allocate(1 << 20)
        assert (one.free_memory(), other.free_memory()) == (1023 << 20, 1 << 30)
        del buffer
        assert one.free_memory() == 1 << 30


def test_a_stream_need_not_be_metered(gpu, monkeypatch):
    replace_with_less(monkeypatch, stream.CudaStream, "free_memory")
    with contextlib.closing(opened("cuda")) as device:
        assert device.free_memory() is None


def test_two_devices_on_any_thread_leave_the_current_context_alone(gpu, tmp_path):
    gpu.configure(devices=2)
    path = write_llama(tmp_path / "model.gguf", layers=1, text=False)
    driver.cuInit(0)
    _, theirs = driver.cuDevicePrimaryCtxRetain(0)
    driver.cuCtxPushCurrent(theirs)
    try:
        with runtime.load(path, "cuda:0") as first, runtime.load(path, "cuda:1") as second:
            expected = first.logits([1])
            np.testing.assert_array_equal(second.logits([1]), expected)
            with ThreadPoolExecutor(1) as pool:
                np.testing.assert_array_equal(pool.submit(second.logits, [1]).result(), expected)
                assert not int(pool.submit(driver.cuCtxGetCurrent).result()[1])
        assert int(driver.cuCtxGetCurrent()[1]) == int(theirs)
        assert not gpu.live()
    finally:
        driver.cuCtxPopCurrent()
        assert driver.cuDevicePrimaryCtxRelease(0) == (RESULT.CUDA_SUCCESS,)


@pytest.mark.parametrize("seed", range(4))
def test_buffers_behave_as_arrays_however_the_staging_fills(gpu, monkeypatch, seed):
    monkeypatch.setattr(stream, "STAGING_BYTES", 2048)
    monkeypatch.setattr("ferrule.kernelkit.stream._PART_BYTES", 700)
    random, cuda = np.random.default_rng(seed), CudaBackend()
    with contextlib.closing(cuda.open(cuda.devices()[0], DeviceOptions())) as device:
        pairs = [(device.allocate(5000), np.zeros(5000, np.uint8)) for _ in range(2)]
        for _ in range(400):
            buffer, array = pairs[which := random.integers(2)]
            offset = int(random.choice([256 * random.integers(4), random.integers(5000)]))
            length = min(int(random.choice([0, 4, 256, random.integers(5000)])), 5000 - offset)
            data, action = random.integers(0, 256, length, np.uint8), random.random()
            if action < 0.7:
                buffer.write(offset, data)
                array[offset : offset + length], data[:] = data, 0
            elif action < 0.97:
                buffer.read(offset, data)
                np.testing.assert_array_equal(data, array[offset : offset + length])
            else:
                pairs[which] = device.allocate(5000), np.zeros(5000, np.uint8)
        for use in (buffer.read, buffer.write):
            with pytest.raises(BackendError, match="outside"):
                use(5000, np.zeros(16, np.uint8))
