from collections import Counter
from dataclasses import replace

import pytest

from ferrule.scheduler import CompiledGraph
from ferrule_vulkan import adapters, commands, context, memory, pipelines, recording, stream
from ferrule_vulkan.api import lib
from ferrule_vulkan.backend import VulkanBackend
from tests.plugin.fakes import schedule
from tests.vulkan.setups import SETUPS, complaints


@pytest.fixture
def lavapipe(monkeypatch, capfd):
    """This process finds only Debian's lavapipe, and the validation layer must stay silent."""
    for name, value in SETUPS["subgroups-4"].environment().items():
        monkeypatch.setenv(name, value)
    yield
    assert not complaints("".join(capfd.readouterr()))[:5]


@pytest.fixture
def compile(lavapipe):
    """Compiles a graph strictly, on a device with any features replaced."""
    made = []

    def compile(graph, **features):
        backend = VulkanBackend(lambda found: replace(found, **features))
        made.append(CompiledGraph(graph, schedule(backend, strict=True)))
        return made[-1]

    yield compile
    for compiled in made:
        compiled.close()


class Spy:
    """Stands for the Vulkan library. It logs each call, and can make one fail without running."""

    def __init__(self):
        self.calls = []
        self.fault = None
        """(function, n, result): the nth call of the function from now gives that result."""

    def __getattr__(self, name):
        def call(*arguments):
            if self.fault and self.fault[0] == name:
                _, left, result = self.fault
                self.fault = (name, left - 1, result) if left else None
                if not left:
                    return result
            self.calls.append((name, arguments))
            return getattr(lib, name)(*arguments)

        return call

    def counts(self):
        return Counter(name for name, _ in self.calls)

    def allocations(self):
        return self.counts()["vkAllocateMemory"] - self.counts()["vkFreeMemory"]


@pytest.fixture
def spy(lavapipe, monkeypatch):
    spy = Spy()
    for module in (adapters, commands, context, memory, pipelines, recording, stream):
        monkeypatch.setattr(module, "lib", spy)
    return spy
