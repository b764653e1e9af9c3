"""Failed allocations, lost devices and bad indices, and that none of them leaks."""

import contextlib
import gc
import itertools
import os

import numpy as np
import pytest
from cuda.bindings import driver

import ferrule
from ferrule import ir, runtime
from ferrule.engine.cache import PAGES
from ferrule.plugin import DeviceOptions
from ferrule.scheduler import CompiledGraph
from ferrule_cuda.backend import CudaBackend
from tests.models.tiny import write_llama
from tests.plugin.fakes import schedule

RESULT = driver.CUresult


@pytest.fixture(autouse=True)
def held(gpu):
    """Another library's hold on the context, without which its release would hide any leak."""
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxRetain(0)
    gpu.take_counts()
    yield
    left = gpu.live()
    driver.cuDevicePrimaryCtxRelease(0)
    assert not left


@pytest.fixture
def path(tmp_path):
    return write_llama(tmp_path / "model.gguf", layers=1, text=False)


@contextlib.contextmanager
def compiled(graph):
    with contextlib.closing(schedule(CudaBackend(), strict=True)) as scheduler:
        yield CompiledGraph(graph, scheduler)


@pytest.mark.parametrize(
    "function",
    [
        *("cuDevicePrimaryCtxRetain", "cuStreamCreate", "cuMemHostAlloc", "cuMemAlloc"),
        *("cuLinkComplete", "cuModuleLoadData", "cuModuleGetFunction", "cuGraphCreate"),
        *("cuGraphAddKernelNode", "cuGraphInstantiateWithFlags", "cuGraphLaunch"),
    ],
)
def test_any_call_may_run_out_of_memory(gpu, monkeypatch, tmp_path, function):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    x = ir.input("x", [2])
    for n in itertools.count():
        gpu.fail(function, RESULT.CUDA_ERROR_OUT_OF_MEMORY, after=n)
        try:
            with compiled(ir.Graph({"y": ir.exp(x * ir.constant([0.0, 0.0]))})) as run:
                assert run(x=[1, 2])["y"].tolist() == [1, 1]
        except ferrule.OutOfMemoryError as error:
            assert "nvidia-smi" in str(error) and not gpu.live()
        else:
            break
    counts, refused = gpu.take_counts(), function == "cuDevicePrimaryCtxRetain"
    assert n > 0 and counts["cuCtxPushCurrent"] == counts["cuCtxPopCurrent"]
    assert counts["cuDevicePrimaryCtxRetain"] - refused == counts["cuDevicePrimaryCtxRelease"]


def test_a_gpu_that_is_too_small(gpu, path):
    gpu.configure(memory=1 << 20)
    with pytest.raises(ferrule.OutOfMemoryError, match=r"cuda:0 ran out of memory.*context"):
        runtime.load(path, "cuda", fit=False)


def test_a_model_outlives_a_cache_that_cannot_grow(gpu, path):
    with runtime.load(path, "cuda") as model:
        start = model.logits([1])
        live = gpu.live()
        gpu.fail("cuMemAlloc", RESULT.CUDA_ERROR_OUT_OF_MEMORY, after=1)
        with pytest.raises(ferrule.OutOfMemoryError, match="context"):
            model._engine.scheduler.grow(PAGES.name, 64)
        assert gpu.live() == live
        np.testing.assert_array_equal(model.logits([1]), start)


def test_an_idle_plan_does_not_keep_the_cache_that_was_outgrown(gpu, path):
    gpu.configure(idle=True)
    with runtime.load(path, "cuda") as model:
        model.logits([1]), model.logits([1] * 128)
        live = gpu.live()
        model.logits([1] * 1152)
        assert gpu.live() == live


@pytest.mark.parametrize("function", ["cuGraphLaunch", "cuStreamSynchronize"])
@pytest.mark.parametrize("fault", ["ILLEGAL_ADDRESS", "LAUNCH_TIMEOUT"])
def test_a_lost_device(gpu, path, function, fault):
    with runtime.load(path, "cuda") as model:
        model.logits([1])
        gpu.fail(function, getattr(RESULT, f"CUDA_ERROR_{fault}"))
        for _ in range(2):
            with pytest.raises(ferrule.DeviceLostError, match=f"{fault}.*process restarts"):
                model.logits([1])
    # Nothing can be freed in a context that is lost, but all goes with its last reference.
    driver.cuDevicePrimaryCtxRelease(0)
    driver.cuDevicePrimaryCtxRetain(0)


@pytest.mark.parametrize("close", [False, True])
def test_a_device_that_is_dropped_or_closed_first(gpu, close):
    backend, data = CudaBackend(), np.zeros(4, np.uint8)
    device = backend.open(backend.devices()[0], DeviceOptions())
    buffer = device.allocate(4)
    buffer.write(0, data)
    if close:
        device.close()
        assert not gpu.live()
        for name in ("read", "write"):
            with pytest.raises(ferrule.BackendError, match="closed"):
                getattr(buffer, name)(0, data)
    del device, buffer
    gc.collect()
    assert gpu.take_counts()["cuDevicePrimaryCtxRelease"] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_device_alone(gpu):
    backend, data = CudaBackend(), np.zeros(4, np.uint8)
    with contextlib.closing(backend.open(backend.devices()[0], DeviceOptions())) as device:
        buffer = device.allocate(4)
        if not (child := os.fork()):
            status = 1
            try:
                gpu.take_counts()
                with pytest.raises(ferrule.BackendError, match="fork"):
                    buffer.write(0, data)
                del buffer
                device.close()
                status = gpu.take_counts().total()
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
