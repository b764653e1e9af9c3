"""Finds backends through the `ferrule.backends` entry point, and picks devices."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import EntryPoint, entry_points

from ferrule.errors import BackendError
from ferrule.plugin import (
    Backend,
    Device,
    DeviceInfo,
    DeviceOptions,
    GroupInfo,
    Session,
    hooks,
    loading,
)
from ferrule.plugin.loading import Plugin
from ferrule.scheduler.failures import Blame
from ferrule.scheduler.residence import Residence

ENTRY_POINT = "ferrule.backends"
AUTO = "auto"


class Registry:
    """A plugin is imported when it is first needed, and one that fails harms no other. This is the
    `Host` that each is given.

    The backends of Ferrule's own distribution come first, in its order, and the rest by name. So
    installing a plugin cannot take a bundled backend's name, or its place as the host.
    """

    def __init__(self, entries: Iterable[EntryPoint]) -> None:
        self._claims: dict[str, list[EntryPoint]] = {}
        for entry in sorted(entries, key=lambda e: () if _bundled(e) else (e.name, e.value)):
            claims = self._claims.setdefault(entry.name, [])
            if all(claim.value != entry.value for claim in claims):
                claims.append(entry)
        self._backends: dict[str, Backend] = {}
        self._outcomes: dict[str, Plugin | str] = {}

    def names(self) -> list[str]:
        """Of every installed backend, usable or not. It imports none."""
        return sorted(self._claims)

    def devices(self) -> list[DeviceInfo]:
        return [info for plugin in self._usable(self._claims) for info in plugin.devices]

    def problems(self) -> dict[str, str]:
        """Why each unusable backend is so."""
        problems = {}
        for name, (first, *rivals) in self._claims.items():
            if isinstance(found := self._outcome(name), str):
                problems[name] = found
            for rival in rivals if _bundled(first) else ():
                problems[f"{name} from {_origin(rival)}"] = (
                    "It repeats the name of a bundled backend; rename it or uninstall it."
                )
        return problems

    def select(self, request: str) -> DeviceInfo:
        """The device for "auto", a backend's name or a device id. Never a substitute."""
        if request == AUTO:
            # Memory is no guide: an integrated GPU may report all of the system's.
            asked = self._usable(filter(self._worth_asking, self._claims))
            best = [plugin.best for plugin in asked if plugin.devices]
            faster = [info for info in best if info.priority > 0 and not info.software]
            return max(faster, key=lambda info: info.priority, default=None) or self.host()
        name, colon, _ = str(request).partition(":")
        plugin = self._loaded(name)
        if not colon or (not plugin.devices and request == f"{name}:0"):
            return plugin.best
        for info in plugin.devices:
            if info.id == request:
                return info
        known = ", ".join(info.id for info in plugin.devices)
        raise BackendError(f"There is no device {request}. The {name} backend has: {known}.")

    def groups(self, request: str) -> bool:
        """Whether it names a backend that computes on other devices."""
        return request != AUTO and self._loaded(str(request).partition(":")[0]).groups

    def group(
        self, request: str, index: int, members: Sequence[str], shares: Sequence[float] = ()
    ) -> GroupInfo:
        """These devices as one: by the backend that `request` names, or else the first that can."""
        named = [str(request).partition(":")[0]] if self.groups(request) else self._claims
        for plugin in self._usable(named):
            if plugin.groups:
                return plugin.group(index, members, shares)
        raise BackendError("No installed backend can make one device of several.")

    def host(self) -> DeviceInfo:
        """The first host. The plugins that come after it are not imported."""
        for plugin in self._usable(self._claims):
            for info in plugin.devices:
                if info.host and not info.software:
                    return info
        problems = "".join(f" {name}: {why}" for name, why in self.problems().items())
        raise BackendError(f"No installed backend can compute on this machine's CPU.{problems}")

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        return self._loaded(info.backend).open(info, options)

    def session(self, info: DeviceInfo, options: DeviceOptions) -> Session:
        from ferrule.scheduler.session import DeviceSession  # Only a group needs it.

        with Blame(info).during("opening"):
            return DeviceSession(Residence(info, self.open(info, options), unfused=options.unfused))

    def _usable(self, names: Iterable[str]) -> Iterator[Plugin]:
        return (found for found in map(self._outcome, names) if isinstance(found, Plugin))

    def _worth_asking(self, name: str) -> bool:
        if isinstance(self._outcomes.get(name), str):
            return False
        try:
            return loading.worth_asking(self._backend(name))
        except BackendError as error:
            self._outcomes.setdefault(name, str(error))
            return False

    def _backend(self, name: str) -> Backend:
        if name not in self._backends:
            self._backends[name] = loading.load(self._owner(name), self)
        return self._backends[name]

    def _loaded(self, name: str) -> Plugin:
        if name not in self._claims:
            known = ", ".join(self.names()) or "none"
            raise BackendError(f"No backend named {name!r} is installed. Installed: {known}.")
        found = self._outcome(name)
        if isinstance(found, str):
            raise BackendError(f"The {name} backend is unavailable. {found}")
        return found

    def _outcome(self, name: str) -> Plugin | str:
        if name not in self._outcomes:
            try:
                self._outcomes[name] = loading.adopt(self._backend(name))
            except BackendError as error:
                self._outcomes[name] = str(error)
        return self._outcomes[name]

    def _owner(self, name: str) -> EntryPoint:
        if name == AUTO or ":" in name:
            raise BackendError(f"No backend can be named {AUTO!r} or have a colon in its name.")
        claims = self._claims[name]
        if len(claims) > 1 and not _bundled(claims[0]):  # Either may be the one that was meant.
            origins = " and ".join(map(_origin, claims))
            raise BackendError(f"{origins} claim this name; uninstall all but one.")
        return claims[0]


def _distribution(entry: EntryPoint) -> str | None:
    try:
        return entry.dist.name if entry.dist else None
    except Exception:  # Damaged metadata, whose error differs from one Python to the next.
        return None


def _bundled(entry: EntryPoint) -> bool:
    return _distribution(entry) == hooks.PROJECT


def _origin(entry: EntryPoint) -> str:
    """What to uninstall."""
    return _distribution(entry) or entry.value


@functools.cache
def installed() -> Registry:
    return Registry(entry_points(group=ENTRY_POINT))
