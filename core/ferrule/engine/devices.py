"""The devices that a load's options name."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ferrule.engine.options import LoadOptions
from ferrule.errors import InputError
from ferrule.plugin import DeviceInfo, GroupInfo
from ferrule.scheduler.registry import AUTO, Registry

HOST = "host"


class Devices(NamedTuple):
    registry: Registry
    split: tuple[DeviceInfo, ...]
    """Those that share the layers, in order."""
    shares: Sequence[float] | None
    """Of the layers, if the user set them."""
    overrides: Mapping[str, DeviceInfo]
    regroup: Callable[[Sequence[float]], GroupInfo] | None = None
    """Makes the one group anew with other shares, if the user left those open."""
    may_spill: bool = False
    mmproj: DeviceInfo | None = None

    def spares(self) -> list[DeviceInfo]:
        """The devices that a fit may add, best first."""
        if not self.may_spill:
            return []
        (chosen,) = self.split
        return [info for info in _real_devices(self.registry, chosen) if info != chosen]


def choose_devices(registry: Registry, backend: str, options: LoadOptions) -> Devices:
    """Call it before any other work. Of a group's processes on several hosts only the first
    returns, and the others need neither a prompt nor any output."""
    names, shares = _Names(registry), options.tensor_split
    regroup, may_spill = None, False
    if registry.groups(backend) and backend.partition(":")[1:] in (("", ""), (":", "0")):
        members = options.devices or ()
        split: tuple[DeviceInfo, ...] = (names.group(backend, members, shares or ()),)
        regroup = None if shares else partial(registry.group, backend, 0, names.ids(members))
        shares = None
    elif options.devices:
        split = tuple(map(names.new, options.devices))
        _check_split(split, backend)
    else:
        chosen = registry.select(backend)
        several = ":" not in backend and not chosen.host and not chosen.software
        split = tuple(_real_devices(registry, chosen)) if several and shares else (chosen,)
        may_spill = several and not shares
    if shares and len(shares) != len(split):
        raise InputError(
            f"tensor_split must have a share for each of {', '.join(info.id for info in split)}, "
            f"and it has {len(shares)}. Name the devices in devices."
        )
    overrides = {pattern: names.known(name) for pattern, name in (options.override or {}).items()}
    mmproj = names.known(options.mmproj_device) if options.mmproj_device else None
    return Devices(registry, split, shares, overrides, regroup, may_spill, mmproj)


class _Names:
    """Turns names into devices, and gives each group an index of its own."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._indices = itertools.count()
        self._groups: dict[str, GroupInfo] = {}

    def new(self, name: str) -> DeviceInfo:
        if name == HOST:
            return self._registry.host()
        if "+" in name:
            return self.group(AUTO, name.split("+"), ())
        if self._registry.groups(name) and ":" not in name:
            return self.group(name, (), ())
        return self._registry.select(name)

    def known(self, name: str) -> DeviceInfo:
        """A group that is named again is the same one."""
        return self._groups.get(name) or self.new(name)

    def group(self, backend: str, members: Sequence[str], shares: Sequence[float]) -> GroupInfo:
        group = self._registry.group(backend, next(self._indices), self.ids(members), shares)
        joined = ["+".join(members)] if len(members) > 1 else []
        for name in (group.backend, group.id, *joined):
            self._groups.setdefault(name, group)
        return group

    def ids(self, members: Sequence[str]) -> list[str]:
        return [self._registry.host().id if name == HOST else name for name in members]


def _check_split(split: Sequence[DeviceInfo], backend: str) -> None:
    ids = [info.id for info in split]
    for at, name in enumerate(ids):
        if name in ids[:at]:
            raise InputError(
                f"devices has {name} twice, and a layer split takes each device once. "
                f"For tensor parallelism, write '{name}+{name}'."
            )
    ids += [member for info in split if isinstance(info, GroupInfo) for member in info.members]
    if backend != AUTO and not any(backend in (name, name.partition(":")[0]) for name in ids):
        raise InputError(
            f"backend is {backend!r}, and devices has none of it. Leave backend out, or add it."
        )


def _real_devices(registry: Registry, like: DeviceInfo) -> list[DeviceInfo]:
    every = registry.devices()
    return [x for x in every if x.backend == like.backend and not (x.software or x.host)]
