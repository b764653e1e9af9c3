"""Groups of CPU members, below the level of a model."""

from ferrule.plugin import DeviceOptions
from ferrule.scheduler import CompiledGraph, Scheduler, registry


def group(*shares, devices=None):
    return registry.installed().group("meta", 0, devices or ["cpu"] * len(shares), shares)


def opened(*shares):
    return registry.installed().open(group(*shares), DeviceOptions(threads=1))


def scheduler(*shares, devices=None):
    info = group(*shares, devices=devices)
    return Scheduler(registry.installed(), info, DeviceOptions(threads=1), strict=True)


def compiled(graph, *shares, devices=None):
    return CompiledGraph(graph, scheduler(*shares, devices=devices))
