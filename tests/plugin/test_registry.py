import sys
from types import ModuleType

import pytest

from ferrule import ir, runtime
from ferrule.plugin import API_VERSION, BackendError
from ferrule.plugin.registry import Registry, installed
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
    kinds = ({"software": True, "memory": 9}, {"memory": 1}, {"memory": 2})
    registry = Registry([HOST, entry(FakeBackend(kinds=kinds))])
    chosen = [registry.select(request).id for request in ("auto", "fake", "fake:0", "host")]
    assert chosen == ["fake:2", "fake:1", "fake:0", "host:0"]
    with pytest.raises(BackendError, match=r"no device fake:3.*fake:0, fake:1, fake:2"):
        registry.select("fake:3")
    with pytest.raises(BackendError, match=r"'other'.*Installed: fake, host"):
        registry.select("other")


def test_auto_never_picks_a_software_device():
    registry = Registry([HOST, entry(FakeBackend(kinds=({"software": True},)))])
    assert registry.select("auto").id == "host:0"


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
