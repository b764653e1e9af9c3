"""Plugins that are not installed, and backends that wrap the CPU to decline, count and fail."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from types import ModuleType

from ferrule.plugin import (
    Device,
    DeviceInfo,
    DeviceOptions,
    OutOfMemoryError,
    hookimpl,
)
from ferrule.plugin.contract import API_VERSION
from ferrule.plugin.loading import required_methods
from ferrule.scheduler import Scheduler
from ferrule.scheduler.registry import Registry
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


def install(monkeypatch, *backends, meta=False):
    """Makes these the only backends that `runtime` finds, or these and the meta backend."""
    grouping = Entry("meta", "ferrule_meta", lambda: import_module("ferrule_meta"))
    registry = Registry([*map(entry, backends), *[grouping] * meta])
    monkeypatch.setattr("ferrule.scheduler.registry.installed", lambda: registry)


def schedule(*backends, threads=1, strict=False, deterministic=False):
    """A scheduler on the first backend."""
    registry = Registry(map(entry, backends))
    options = DeviceOptions(threads, deterministic)
    return Scheduler(registry, registry.select(backends[0].name), options, strict)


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
        if method not in required_methods(Device):
            raise AttributeError(method)

        def call(*arguments):
            self._calls.append((method, arguments))
            return getattr(self._cpu, method)(*arguments)

        return call


def without(*ops, kind=FakeBackend, **fields):
    return kind(lambda node: "no kernel" if node.op.name in ops else None, **fields)


@dataclass
class MeteredBackend(FakeBackend):
    """Knows what its devices hold, and fails on demand. Its log holds nothing alive: `calls` has
    (method, bytes). Its executables are not `Profiled`."""

    fault: tuple | None = None
    """(method, n, error type): the nth call of the method from now fails, counting from 0."""
    capacity: float | tuple = float("inf")
    """Of each device, or a tuple with one for each. A device that has one is `Metered` by it."""
    held: weakref.WeakSet = field(default_factory=weakref.WeakSet)
    open_devices: int = 0
    lock: threading.RLock = field(default_factory=threading.RLock)
    """The members of a group call from threads of their own."""

    def open(self, info, options):
        self.record("open")
        with self.lock:
            self.open_devices += 1
        return _MeteredDevice(self, CpuBackend().open(info, options), info.index)

    def record(self, method, nbytes=0, index=0):
        if self.fault and self.fault[0] == method:
            _, left, error = self.fault
            self.fault = (method, left - 1, error) if left else None
            if not left:
                raise error("planted")
        if method in ("allocate", "upload") and nbytes > self.free_bytes(index):
            raise OutOfMemoryError("it is full")
        self.calls.append((method, nbytes))

    def counts(self):
        return Counter(method for method, _ in self.calls)

    def held_bytes(self, index=None):
        with self.lock:
            return sum(thing.nbytes for thing in self.held if index in (None, thing.index))

    def free_bytes(self, index):
        capacity = self.capacity[index] if isinstance(self.capacity, tuple) else self.capacity
        return capacity - self.held_bytes(index)


class _Held:
    """A buffer, a weight or an executable."""

    def __init__(self, backend, inner, nbytes=0, needs=(), index=0):
        self.index = index
        self._backend, self.inner, self.nbytes, self._needs = backend, inner, nbytes, needs
        with backend.lock:
            backend.held.add(self)

    def write(self, offset, data):
        self._backend.record("write", len(data))
        self.inner.write(offset, data)

    def read(self, offset, data):
        self._backend.record("read", len(data))
        self.inner.read(offset, data)

    def run(self, buffers, extents):
        self._backend.record("run")
        self.inner.run([buffer.inner for buffer in buffers], extents)


class _MeteredDevice:
    def __init__(self, backend, cpu, index):
        self._backend, self._cpu, self._index = backend, cpu, index

    def free_memory(self):
        free = self._backend.free_bytes(self._index)
        return None if free == float("inf") else int(free)

    def declines(self, node):
        return self._backend.declines(node)

    def allocate(self, nbytes):
        self._backend.record("allocate", nbytes, self._index)
        return _Held(self._backend, self._cpu.allocate(nbytes), nbytes, index=self._index)

    def upload(self, weight, matrix):
        self._backend.record("upload", weight.nbytes, self._index)
        resident = self._cpu.upload(weight, matrix)
        return _Held(self._backend, resident, weight.nbytes, index=self._index)

    def compile(self, program):
        self._backend.record("compile")
        weights = {tensor: held.inner for tensor, held in program.weights.items()}
        executable = self._cpu.compile(replace(program, weights=weights))
        return _Held(self._backend, executable, needs=list(program.weights.values()))

    def close(self):
        self._cpu.close()
        with self._backend.lock:
            self._backend.open_devices -= 1
        self._backend.record("close")


def metered_host():
    return MeteredBackend(name="host", kinds=({"host": True},))
