"""Memory's lifetime, and a device that refuses or fails."""

import contextlib
import gc

import numpy as np
import pytest

from ferrule import ir, runtime
from ferrule.plugin import DeviceLostError, DeviceOptions, OutOfMemoryError
from ferrule_sycl.backend import SyclBackend
from tests.models.tiny import write_llama

FREE = "DPCTLfree_with_queue"


@pytest.fixture
def device(spy):
    backend = SyclBackend()
    with contextlib.closing(backend.open(backend.devices()[0], DeviceOptions())) as device:
        yield device


def doubling():
    x = ir.input("x", [2])
    return contextlib.closing(runtime.compile(ir.Graph({"y": x + x}), "sycl", strict=True))


def test_memory_is_freed_with_its_last_reference_once_the_queue_is_idle(device, spy):
    buffer = device.allocate(1 << 20)
    spy.calls.clear()
    del buffer
    assert spy.calls.index("DPCTLEvent_Wait") < spy.calls.index(FREE)


def test_nothing_outlives_a_closed_graph(spy):
    gc.collect()
    spy.calls.clear()
    with doubling() as run:
        run(x=[1, 2])
    del run
    gc.collect()
    assert 0 < sum("aligned_alloc" in name for name in spy.calls) == spy.calls.count(FREE)
    assert len(spy.commands()) == spy.calls.count("DPCTLEvent_Delete")


def test_an_idle_plan_does_not_keep_the_cache_that_was_outgrown(tmp_path, spy):
    with runtime.load(write_llama(tmp_path / "model.gguf", layers=1), "sycl") as model:
        model.logits([1]), model.logits([1] * 128)
        gc.collect()
        spy.calls.clear()
        model.logits([1] * 1152)
        assert 0 < spy.calls.count("DPCTLaligned_alloc_device") == spy.calls.count(FREE)


def test_a_refused_allocation_leaves_the_device_usable(device, spy):
    with pytest.raises(OutOfMemoryError, match=r"gives [\d,]+ at once"):
        device.allocate(1 << 50)
    spy.answers["DPCTLaligned_alloc_device"] = None
    with pytest.raises(OutOfMemoryError, match="Cannot allocate 64 bytes"):
        device.allocate(64)
    spy.answers = {"DPCTLQueue_Memset": None}
    with pytest.raises(OutOfMemoryError, match="no room for 64 bytes"):
        device.allocate(64)
    spy.answers.clear()
    device.allocate(64).read(0, data := np.ones(64, np.uint8))
    assert not data.any()


@pytest.mark.parametrize(
    ("function", "answer", "cause"),
    [
        ("DPCTLQueue_SubmitNDRange", None, "has refused the kernel binary"),
        ("DPCTLQueue_Memcpy", None, "has refused a copy"),
        ("DPCTLQueue_SubmitBarrier", None, "has refused a barrier"),
        ("DPCTLEvent_GetCommandExecutionStatus", 0, "has failed in a run"),
    ],
)
def test_a_failure_is_named_and_the_device_still_closes(spy, function, answer, cause):
    with doubling() as run:
        spy.answers[function] = answer
        with pytest.raises(DeviceLostError, match=cause):
            run(x=[1, 2])
