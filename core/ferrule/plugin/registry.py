"""Finds backends through the `ferrule.backends` entry point, and picks devices."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import pluggy

from ferrule.errors import BackendError
from ferrule.plugin import hooks
from ferrule.plugin.contract import API_VERSION, Backend, Device, DeviceInfo, DeviceOptions

ENTRY_POINT = "ferrule.backends"


@dataclass(frozen=True)
class _Loaded:
    backend: Backend
    devices: tuple[DeviceInfo, ...]


class Registry:
    """A plugin is imported when it is first needed, and one that fails harms no other."""

    def __init__(self, entries: Iterable[EntryPoint]) -> None:
        self._entries: dict[str, set[EntryPoint]] = {}
        for entry in entries:
            self._entries.setdefault(entry.name, set()).add(entry)
        self._outcomes: dict[str, _Loaded | str] = {}

    def devices(self) -> list[DeviceInfo]:
        outcomes = map(self._outcome, sorted(self._entries))
        return [info for found in outcomes if isinstance(found, _Loaded) for info in found.devices]

    def problems(self) -> dict[str, str]:
        """Why each unusable backend is so."""
        outcomes = {name: self._outcome(name) for name in sorted(self._entries)}
        return {name: found for name, found in outcomes.items() if isinstance(found, str)}

    def select(self, request: str) -> DeviceInfo:
        """The device for "auto", a backend's name or a device id. Never a substitute."""
        if request == "auto":
            accelerators = [info for info in self.devices() if not info.software and not info.host]
            return max(accelerators, key=lambda info: info.memory, default=None) or self.host()
        name, colon, _ = str(request).partition(":")
        devices = self._loaded(name).devices
        if not colon:
            return min(devices, key=lambda info: info.software)
        for info in devices:
            if info.id == request:
                return info
        known = ", ".join(info.id for info in devices)
        raise BackendError(f"There is no device {request}. The {name} backend has: {known}.")

    def host(self) -> DeviceInfo:
        for info in self.devices():
            if info.host:
                return info
        problems = "".join(f" {name}: {why}" for name, why in self.problems().items())
        raise BackendError(f"No installed backend can compute on this machine's CPU.{problems}")

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        return self._loaded(info.backend).backend.open(info, options)

    def _loaded(self, name: str) -> _Loaded:
        if name not in self._entries:
            known = ", ".join(sorted(self._entries)) or "none"
            raise BackendError(f"No backend named {name!r} is installed. Installed: {known}.")
        found = self._outcome(name)
        if isinstance(found, str):
            raise BackendError(f"The {name} backend is unavailable. {found}")
        return found

    def _outcome(self, name: str) -> _Loaded | str:
        if name not in self._outcomes:
            try:
                self._outcomes[name] = self._load(name)
            except BackendError as error:
                self._outcomes[name] = str(error)
            except (Exception, SystemExit) as error:  # A stranger's code may raise anything.
                self._outcomes[name] = f"It failed to load: {type(error).__name__}: {error}"
        return self._outcomes[name]

    def _load(self, name: str) -> _Loaded:
        entry, *rivals = sorted(self._entries[name], key=lambda entry: entry.value)
        if rivals:
            modules = " and ".join(rival.value for rival in (entry, *rivals))
            raise BackendError(f"{modules} claim this name; uninstall all but one.")
        manager = pluggy.PluginManager(hooks.PROJECT)
        manager.add_hookspecs(hooks)
        manager.register(entry.load(), name)
        backends: list[Backend] = manager.hook.ferrule_backend()
        if [backend.name for backend in backends] != [name]:
            raise BackendError(f"{entry.value} has no ferrule_backend hook that gives {name!r}.")
        (backend,) = backends
        if backend.api_version != API_VERSION:
            raise BackendError(
                f"It targets plugin API {backend.api_version} and this Ferrule has {API_VERSION}; "
                "install matching versions."
            )
        devices = tuple(backend.devices())
        if not devices:
            raise BackendError("It found no device.")
        return _Loaded(backend, devices)


@functools.cache
def installed() -> Registry:
    return Registry(entry_points(group=ENTRY_POINT))
