import contextlib
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from ferrule import ir, runtime
from ferrule.errors import BackendError, OutOfMemoryError
from ferrule.ir.dtypes import BY_NAME
from ferrule.ir.op import OPS
from ferrule.scheduler.trace import Trace
from ferrule_cpu import tiers
from ferrule_cpu.device import CpuDevice
from ferrule_cpu.lowering import FORMATS, KERNELS

X = ir.input("x", (64, 1024))


@pytest.fixture
def device():
    with contextlib.closing(CpuDevice(tiers.usable()[0].library, 1, 0)) as device:
        yield device


def thread_ids():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def ticks(threads):
    """The user and system time of these threads."""
    fields = [Path(f"/proc/self/task/{id}/stat").read_text().split(")")[-1] for id in threads]
    return sum(int(count) for line in fields for count in line.split()[11:13])


def test_an_idle_pool_uses_no_cpu_and_closing_ends_its_threads():
    before = thread_ids()
    with runtime.compile(ir.Graph({"y": X + 1}), "cpu", threads=4) as compiled:
        workers = thread_ids() - before
        assert len(workers) == 3
        compiled(x=np.zeros(X.shape))
        time.sleep(0.1)
        start = ticks(workers)
        time.sleep(0.3)
        assert ticks(workers) - start <= 1
        assert (compiled(x=np.ones(X.shape))["y"] == 2).all()
    time.sleep(0.05)  # A joined thread stays listed for a moment.
    assert not workers & thread_ids()


@pytest.mark.parametrize("rows", [1, 64], ids=["one task", "many tasks"])
def test_a_signal_interrupts_a_run_and_leaves_it_usable(rows):
    def interrupt(*_):
        raise TimeoutError

    count, x = ir.input("count", [], ir.I32), ir.input("x", (rows, 1024))
    (y,) = ir.loop(lambda _, x: [ir.sin(x)], count, x, limit=10**9)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with runtime.compile(ir.Graph({"y": y}), "cpu", threads=2) as compiled:
            start = time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with pytest.raises(TimeoutError):
                compiled(count=1_000_000 // rows, x=np.ones(x.shape))
            assert time.monotonic() - start < 1
            np.testing.assert_allclose(compiled(count=1, x=np.ones(x.shape))["y"], np.sin(1), 1e-6)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("name", sorted(KERNELS))
def test_an_unknown_attribute_is_declined(device, name):
    assert device.declines(ir.Node(OPS[name], [X], {}, [X.type])) is None
    assert "softcap" in device.declines(ir.Node(OPS[name], [X], {"softcap": 1}, [X.type]))


def test_an_unknown_type_is_declined(device):
    weight = ir.Weight("w", ir.DType("q1", 99, 32, 4, bits=1), (1, 1024), np.zeros(128, np.uint8))
    assert "type q1" in device.declines(ir.matmul(X, ir.constant(weight)).origin)


def test_the_listed_formats_are_those_of_the_kernels():
    source = Path(__file__).parents[2] / "backends/cpu/native/kernels/format.cpp"
    cases = re.findall(r"case (\d+): return \w+<(\w+)", source.read_text())
    assert {int(id): name.lower() for id, name in cases} == {
        BY_NAME[name].gguf_id: "f32" if name == "i32" else name for name in FORMATS
    }


def test_failures_to_start_or_allocate_are_backend_errors(device, tmp_path):
    with pytest.raises(BackendError, match=r"absent\.so"):
        CpuDevice(tmp_path / "absent.so", 1, 0)
    with pytest.raises(OutOfMemoryError, match="Cannot allocate"):
        device.allocate(1 << 62)


def test_a_profile_does_what_a_run_does_and_times_each_kernel():
    w = ir.constant(np.random.default_rng(0).standard_normal((2048, 1024)))
    graph = ir.Graph({"y": ir.reduce_max(ir.matmul(ir.sin(X.reshape(64, 1024)), w))})
    x = np.random.default_rng(1).standard_normal(X.shape)
    with runtime.compile(graph, "cpu", threads=1) as compiled:
        expected = compiled(x=x)["y"]
        compiled(x=-x)
        trace = compiled._scheduler.trace = Trace()
        np.testing.assert_array_equal(compiled(x=x)["y"], expected)
    (stage,) = (span for span in trace.spans if span.kind == "stage")
    kernels = [span for span in trace.spans if span.kind == "kernel"]
    assert [span.name for span in kernels] == ["sin", "matmul", "reduce_max"]
    assert [span.node.op.name for span in kernels] == ["sin", "matmul", "reduce_max"]
    assert all(span.seconds > 0 for span in kernels)
    assert sum(span.seconds for span in kernels) < stage.seconds
