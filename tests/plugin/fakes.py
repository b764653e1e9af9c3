"""Plugins that are not installed, and a backend that wraps the CPU and declines things."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

from ferrule.plugin import API_VERSION, DeviceInfo, DeviceOptions, hookimpl
from ferrule.plugin.registry import Registry
from ferrule.scheduler import Scheduler
from ferrule_cpu.backend import CpuBackend


@dataclass(frozen=True)
class Entry:
    """What the registry needs of an entry point."""

    name: str
    value: str
    load: Callable


def entry(backend, module="plugin", name=None):
    plugin = ModuleType(module)
    plugin.ferrule_backend = hookimpl(lambda: backend)
    return Entry(name or backend.name, module, lambda: plugin)


def schedule(*backends, threads=1, strict=False):
    """A scheduler on the first backend."""
    registry = Registry(map(entry, backends))
    return Scheduler(registry, registry.select(backends[0].name), DeviceOptions(threads), strict)


@dataclass
class FakeBackend:
    declines: Callable = lambda node: None
    name: str = "fake"
    api_version: int = API_VERSION
    kinds: tuple[dict, ...] = ({},)
    """For each device, its fields of `DeviceInfo`."""
    calls: list = field(default_factory=list)
    """Every call to its devices, as (method, arguments)."""

    def devices(self):
        return [
            DeviceInfo(self.name, index, "Fake", **{"memory": 1 << 30, **kind})
            for index, kind in enumerate(self.kinds)
        ]

    def open(self, info, options):
        return _FakeDevice(self, CpuBackend().open(info, options))

    def called(self, method):
        return [arguments for name, arguments in self.calls if name == method]


class _FakeDevice:
    def __init__(self, backend, cpu):
        self.declines = backend.declines
        self._calls = backend.calls
        self._cpu = cpu

    def __getattr__(self, method):
        def call(*arguments):
            self._calls.append((method, arguments))
            return getattr(self._cpu, method)(*arguments)

        return call
