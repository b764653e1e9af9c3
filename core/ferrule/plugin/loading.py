"""Imports one plugin and holds it to the contract. Whatever goes wrong is a `BackendError`."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import EntryPoint
from typing import cast

import pluggy

from ferrule.errors import BackendError, FerruleError
from ferrule.plugin import hooks
from ferrule.plugin.additions import Screening
from ferrule.plugin.contract import API_VERSION, Backend, Device, DeviceInfo, DeviceOptions
from ferrule.plugin.groups import GroupInfo, Grouping, Host

_MISMATCH = f"this Ferrule has {API_VERSION}; install matching versions."


@dataclass(frozen=True)
class Plugin:
    backend: Backend
    devices: tuple[DeviceInfo, ...]

    @property
    def best(self) -> DeviceInfo:
        """The first that it lists, with real hardware ahead of an emulation, or else a group."""
        return min(self.devices, key=lambda info: info.software) if self.devices else self.group()

    @property
    def groups(self) -> bool:
        return hasattr(self.backend, "group")

    def group(
        self, index: int = 0, members: Sequence[str] = (), shares: Sequence[float] = ()
    ) -> GroupInfo:
        with contained(f"The {self.backend.name} backend failed to make a group", FerruleError):
            return cast("Grouping", self.backend).group(index, members, shares)

    def open(self, info: DeviceInfo, options: DeviceOptions) -> Device:
        with contained(f"Opening {info.id} failed"):
            device = self.backend.open(info, options)
            try:
                _require_methods(device, Device, f"The device {info.id}")
            except BackendError:
                with contextlib.suppress(Exception):  # `close` may be the method that it lacks.
                    device.close()
                raise
        return device


def load(entry: EntryPoint, host: Host) -> Backend:
    with contained("It failed to load"):
        backend = _backend(entry, host)
        _require_version(backend)
        if getattr(backend, "name", None) != entry.name:
            raise _no_hook(entry)
        return backend


def worth_asking(backend: Backend) -> bool:
    with contained("It failed to load"):
        return not isinstance(backend, Screening) or bool(backend.worth_asking())


def adopt(backend: Backend) -> Plugin:
    """Asks for its devices. It need not be installed."""
    with contained("It failed to load"):
        _require_version(backend)
        _require_methods(backend, Backend, "Its backend")
        plugin = Plugin(backend, _checked(backend.devices(), backend.name))
        if not plugin.devices and not plugin.groups:
            raise BackendError("It found no device.")
        return plugin


@contextlib.contextmanager
def contained(failure: str, worded: type[Exception] = BackendError) -> Iterator[None]:
    """A stranger's code may raise anything, such as `SystemExit` or a Rust panic."""
    try:
        yield
    except (worded, KeyboardInterrupt):
        raise
    except BaseException as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        raise BackendError(f"{failure}: {cause}") from error


def required_methods(protocol: type) -> list[str]:
    return [name for name, member in vars(protocol).items() if callable(member) and name[0] != "_"]


def _backend(entry: EntryPoint, host: Host) -> Backend:
    """A plugin for another API may fail before it can give its version, by wanting a name or a
    hook argument that this one lacks."""
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    try:
        manager.register(entry.load(), entry.name)
    except (ImportError, pluggy.PluginValidationError) as error:
        if isinstance(error, ImportError) and str(error.name).partition(".")[0] != hooks.PROJECT:
            raise
        wanted = " ".join(str(error).split())
        raise BackendError(
            f"It seems to target another plugin API ({wanted}), and {_MISMATCH}"
        ) from error
    backends: list[Backend] = manager.hook.ferrule_backend(host=host)
    if len(backends) != 1:
        raise _no_hook(entry)
    return backends[0]


def _require_version(backend: Backend) -> None:
    """This comes first, since another API may have changed everything else."""
    version = getattr(backend, "api_version", None)
    if version is None:
        raise BackendError(f"Its backend has no api_version; this Ferrule has {API_VERSION}.")
    if version != API_VERSION:
        raise BackendError(f"It targets plugin API {version!r} and {_MISMATCH}")


def _no_hook(entry: EntryPoint) -> BackendError:
    return BackendError(f"{entry.value} has no ferrule_backend hook that gives {entry.name!r}.")


def _require_methods(given: object, protocol: type, subject: str) -> None:
    missing = [
        name for name in required_methods(protocol) if not callable(getattr(given, name, None))
    ]
    if missing:
        raise BackendError(f"{subject} lacks these methods: {', '.join(missing)}.")


def _checked(listed: object, backend: str) -> tuple[DeviceInfo, ...]:
    if not isinstance(listed, Iterable):
        raise BackendError(f"Its devices() gave {type(listed).__name__}, not a list of DeviceInfo.")
    devices = tuple(listed)
    for info in devices:
        if flaw := _flaw(info, backend):
            raise BackendError(f"It lists a malformed device: {flaw}.")
    if len({info.index for info in devices}) < len(devices):
        raise BackendError("It lists two devices with the same index.")
    return devices


def _flaw(info: object, backend: str) -> str | None:
    if not isinstance(info, DeviceInfo):
        return f"{info!r} is not a DeviceInfo"
    for field in fields(DeviceInfo):
        value = getattr(info, field.name)
        # Exactly, since True would print as an index, and NumPy's scalars are not JSON.
        if type(value) is not {"str": str, "int": int, "bool": bool}[str(field.type)]:
            return f"its {field.name} is {value!r}, which is not a plain {field.type}"
    if info.backend != backend:
        return f"its backend is {info.backend!r} and not {backend!r}"
    if info.index < 0 or not 0 <= info.memory < 2**64:
        return f"its index ({info.index}) or its memory ({info.memory}) is out of range"
    return None
