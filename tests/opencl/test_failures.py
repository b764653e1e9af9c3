"""Failed allocations and lost devices, and that memory is given back."""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import ferrule
from ferrule import runtime
from ferrule.plugin import DeviceOptions
from ferrule_opencl.api import cl
from ferrule_opencl.backend import OpenclBackend
from ferrule_opencl.stream import OpenclStream
from tests.models.tiny import random_ids, write_llama


@pytest.fixture
def path(tmp_path):
    return write_llama(tmp_path / "model.gguf", layers=1, text=False)


@pytest.fixture
def held(monkeypatch):
    """The buffers that are alive."""
    held, allocate = weakref.WeakSet(), OpenclStream.allocate

    def noted(stream, nbytes):
        held.add(memory := allocate(stream, nbytes))
        return memory

    monkeypatch.setattr(OpenclStream, "allocate", noted)
    return held


@contextlib.contextmanager
def failing(function, status):
    def fail(*arguments, **more):
        raise cl.RuntimeError(cl._cl._ErrorRecord(function, getattr(cl.status_code, status), ""))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cl, function, fail)
        yield


@pytest.mark.parametrize("status", ["MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES"])
def test_a_model_outlives_a_cache_that_cannot_grow(held, path, status):
    ids = random_ids(1100)
    with runtime.load(path, "opencl") as model:
        start, count = model.logits(ids[:128]), len(held)
        full = pytest.raises(ferrule.OutOfMemoryError, match="context")
        with failing("enqueue_fill_buffer", status), full:
            model.logits(ids)
        del full
        gc.collect()
        assert len(held) == count
        np.testing.assert_array_equal(model.logits(ids)[:128], start)


def test_an_idle_plan_does_not_keep_the_cache_that_was_outgrown(held, path):
    with runtime.load(path, "opencl") as model:
        model.logits([1]), model.logits([1] * 128)
        count = len(held)
        model.logits([1] * 1152)
        assert len(held) == count
    assert not held


@pytest.mark.parametrize("function", ["enqueue_nd_range_kernel", "enqueue_copy"])
def test_a_lost_device_stays_lost(path, function):
    with runtime.load(path, "opencl") as model:
        model.logits([1])
        lost = {"expected_exception": ferrule.DeviceLostError, "match": "OUT_OF_RESOURCES"}
        with failing(function, "OUT_OF_RESOURCES"), pytest.raises(**lost):
            model.logits([1])
        with pytest.raises(**lost):
            model.logits([1])


def test_any_other_error_is_a_backend_error(path):
    refused = pytest.raises(ferrule.BackendError, match=r"OpenCL failed on .*INVALID_DEVICE")
    with failing("Context", "INVALID_DEVICE"), refused:
        runtime.load(path, "opencl")


def test_a_buffer_of_a_closed_device():
    backend, data = OpenclBackend(), np.zeros(4, np.uint8)
    device = backend.open(backend.devices()[0], DeviceOptions())
    buffer = device.allocate(4)
    buffer.write(0, data)
    device.close()
    for use in (buffer.read, buffer.write):
        with pytest.raises(ferrule.BackendError, match="closed"):
            use(0, data)
