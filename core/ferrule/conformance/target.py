"""The device under test. It stays open from case to case, since opening one is slow."""

from __future__ import annotations

import contextlib
import time
import traceback
from pathlib import Path
from typing import Self

from ferrule.conformance.case import Case, Mismatch, Unsupported
from ferrule.conformance.report import Outcome, Result
from ferrule.errors import BackendError, DeviceLostError, InputError
from ferrule.plugin import API_VERSION, Backend, Device, DeviceOptions, registry


class Target:
    def __init__(self, backend: str | Backend) -> None:
        if isinstance(backend, str):
            self.info = registry.installed().select(backend)
            self._open = registry.installed().open
        else:
            _check(backend)
            if not (devices := backend.devices()):
                raise BackendError(f"The {backend.name} backend found no device.")
            self.info = min(devices, key=lambda info: info.software)
            self._open = backend.open
        self.decomposed: list[str] = []
        """What the running case could not run as written, and why."""
        self._devices: dict[bool, Device] = {}
        self.device()

    def open(self, deterministic: bool = False) -> Device:
        """A device of the caller's own, to close."""
        return self._open(self.info, DeviceOptions(deterministic=deterministic))

    def device(self, deterministic: bool = False) -> Device:
        if deterministic not in self._devices:
            self._devices[deterministic] = self.open(deterministic)
        return self._devices[deterministic]

    def run(self, case: Case) -> Result:
        start = time.perf_counter()
        outcome, detail = self._outcome(case)
        return Result(case.name, outcome, detail, time.perf_counter() - start)

    def close(self) -> None:
        while self._devices:
            # A fault here is reported by the case on closing, and must not cost the report.
            with contextlib.suppress(Exception):
                self._devices.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _outcome(self, case: Case) -> tuple[Outcome, str]:
        self.decomposed.clear()
        try:
            case.check(self)
        except Unsupported as reason:
            return "unsupported", str(reason)
        except Mismatch as mismatch:
            return "failed", str(mismatch)
        except (Exception, SystemExit) as error:  # A stranger's code may raise anything.
            if isinstance(error, DeviceLostError):
                self.close()
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            return "failed", f"{type(error).__name__} at {place}: {error}"
        if self.decomposed:
            return "decomposed", "\n".join(dict.fromkeys(self.decomposed))
        return "passed", ""


def _check(backend: Backend) -> None:
    if not all(hasattr(backend, name) for name in ("name", "api_version", "devices", "open")):
        raise InputError(f"The suite takes a name, a device id or a Backend, not {backend!r:.60}.")
    if backend.api_version != API_VERSION:
        raise BackendError(
            f"The {backend.name} backend targets plugin API {backend.api_version} and this Ferrule "
            f"has {API_VERSION}; install matching versions."
        )
