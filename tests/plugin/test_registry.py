import itertools
import sys
from importlib.metadata import entry_points
from types import ModuleType

import pytest

from ferrule import ir, runtime
from ferrule.plugin import BackendError, DeviceOptions, OutOfMemoryError, may_have_gpu
from ferrule.plugin.contract import API_VERSION
from ferrule.scheduler.registry import ENTRY_POINT, Registry, installed
from tests.plugin.fakes import Entry, FakeBackend, entry

HOST = entry(FakeBackend(name="host", kinds=({"host": True, "memory": 1 << 40},)))


class Driverless(FakeBackend):
    def devices(self):
        raise BackendError("Install the driver.")


BROKEN = {
    "ZeroDivisionError": [Entry("fake", "plugin", lambda: 1 / 0)],
    "SystemExit: no driver": [Entry("fake", "plugin", lambda: sys.exit("no driver"))],
    "Install the driver": [entry(Driverless())],
    "one and two claim this name": [entry(FakeBackend(), "two"), entry(FakeBackend(), "one")],
    f"targets plugin API {API_VERSION + 1}": [entry(FakeBackend(api_version=API_VERSION + 1))],
    "found no device": [entry(FakeBackend(kinds=()))],
    "empty has no ferrule_backend hook": [Entry("fake", "empty", lambda: ModuleType("empty"))],
    "hook that gives 'fake'": [entry(FakeBackend(name="host"), name="fake")],
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_plugin_harms_no_other_and_is_never_swapped(cause):
    registry = Registry([*BROKEN[cause], HOST])
    assert [info.id for info in registry.devices()] == ["host:0"]
    assert registry.select("auto").id == "host:0"
    assert list(registry.problems()) == ["fake"]
    with pytest.raises(BackendError, match=f"fake backend is unavailable.*{cause}"):
        registry.select("fake")
    with pytest.raises(BackendError, match=f"No installed backend.*{cause}"):
        Registry(BROKEN[cause]).select("auto")


def test_selection():
    kinds = ({"software": True}, {"priority": 2}, {"priority": 2})
    registry = Registry([HOST, entry(FakeBackend(kinds=kinds))])
    chosen = [registry.select(request).id for request in ("auto", "fake", "fake:0", "host")]
    assert chosen == ["fake:1", "fake:1", "fake:0", "host:0"]
    with pytest.raises(BackendError, match=r"no device fake:3.*fake:0, fake:1, fake:2"):
        registry.select("fake:3")
    with pytest.raises(BackendError, match=r"'other'.*Installed: fake, host"):
        registry.select("other")


@pytest.mark.parametrize(
    "kind", [{}, {"host": True}, {"software": True, "priority": 3}, {"priority": -1}], ids=str
)
def test_a_device_that_does_not_claim_to_be_faster_never_displaces_the_cpu(kind):
    stranger = entry(FakeBackend(name="a", kinds=({"memory": 1 << 50, **kind},)))
    registry = Registry([stranger, *entry_points(group=ENTRY_POINT, name="cpu")])
    assert [registry.select("auto").id, registry.host().id] == ["cpu:0", "cpu:0"]
    assert registry.select("a").id == "a:0"


INTEGRATED, DISCRETE = {"priority": 1, "memory": 64 << 30}, {"priority": 2, "memory": 8 << 30}


@pytest.mark.parametrize(
    ("a", "b", "chosen"),
    [
        ([DISCRETE, INTEGRATED], [], "a:0"),
        ([INTEGRATED], [DISCRETE, INTEGRATED], "b:0"),
        ([DISCRETE], [{**DISCRETE, "priority": 3, "memory": 7 << 30}], "b:0"),
        ([DISCRETE], [{**DISCRETE, "memory": 9 << 30}], "a:0"),
        ([], [INTEGRATED], "b:0"),
    ],
)
def test_auto_goes_by_priority_and_never_by_memory_or_the_order_of_installing(a, b, chosen):
    entries = [entry(FakeBackend(name=name, kinds=kinds)) for name, kinds in (("a", a), ("b", b))]
    for order in itertools.permutations([HOST, *entries]):
        assert Registry(order).select("auto").id == chosen


def test_ctrl_c_during_an_import_is_not_the_plugins_fault():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Registry([Entry("slow", "slow", interrupted)]).devices()


@pytest.mark.parametrize("error", [OutOfMemoryError, RuntimeError])
def test_a_failure_to_open_is_a_backend_error_and_keeps_its_type(error):
    class Busy(FakeBackend):
        def open(self, info, options):
            raise error("busy")

    registry = Registry([entry(Busy())])
    with pytest.raises(BackendError, match="busy") as raised:
        registry.open(registry.select("fake"), DeviceOptions())
    assert isinstance(raised.value, OutOfMemoryError) == (error is OutOfMemoryError)


def test_a_plugin_is_loaded_once_and_only_when_needed():
    loads = []
    registry = Registry([HOST, Entry("lazy", "lazy", lambda: loads.append("lazy"))])
    registry.select("host")
    assert loads == []
    registry.devices()
    registry.problems()
    assert loads == ["lazy"]


def test_the_cpu_is_found_through_its_entry_point():
    assert installed().host().id == "cpu:0"


def test_compile_never_swaps_a_missing_backend():
    with pytest.raises(BackendError, match="No backend named 'absent'"):
        runtime.compile(ir.Graph({"y": -ir.input("x", [1])}), backend="absent")


@pytest.mark.parametrize(
    ("answer", "chosen"),
    [(lambda: True, "fake:0"), (lambda: False, "host:0"), (sys.exit, "host:0")],
)
def test_auto_asks_only_a_backend_that_is_worth_it(answer, chosen):
    backend = FakeBackend(kinds=({"priority": 1},))
    backend.worth_asking = answer
    assert Registry([HOST, entry(backend)]).select("auto").id == chosen
    assert Registry([HOST, entry(backend)]).select("fake").id == "fake:0"


def test_a_gpu_is_told_by_its_device_file(monkeypatch, tmp_path):
    monkeypatch.setattr("ferrule.system._GPU_FILES", [f"{tmp_path}/renderD*"])
    assert not may_have_gpu()
    (tmp_path / "renderD128").touch()
    assert may_have_gpu()


def test_ties_on_one_gpu_go_to_vulkan_and_then_to_opencl():
    assert list(installed()._claims)[:6] == ["cpu", "cuda", "vulkan", "opencl", "sycl", "meta"]
