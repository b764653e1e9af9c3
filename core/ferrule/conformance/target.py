"""The device under test. It stays open from case to case, since opening one is slow."""

from __future__ import annotations

import contextlib
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from ferrule.conformance.case import Case, Mismatch, Unsupported
from ferrule.conformance.report import Outcome, Result
from ferrule.errors import BackendError, DeviceLostError, InputError
from ferrule.plugin import Backend, Device, DeviceOptions, loading
from ferrule.scheduler import registry

_NO_BACKEND = {"ferrule", "numpy", *sys.stdlib_module_names}


class Target:
    def __init__(self, backend: str | Backend, members: Sequence[str] = ()) -> None:
        if isinstance(backend, str):
            found = registry.installed()
            if members and not found.groups(backend):
                raise InputError(
                    f"Only a backend that groups devices takes them, and not {backend}."
                )
            self.info = found.group(backend, 0, members) if members else found.select(backend)
            self._open = found.open
        else:
            plugin = _adopted(backend)
            self.info, self._open = plugin.best, plugin.open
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
        try:
            (outcome, detail), trace = self._outcome(case), ""
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Such as `SystemExit`, or a Rust panic.
            if isinstance(error, DeviceLostError):
                self.close()
            outcome, detail = "failed", f"{type(error).__name__} at {_place(error)}: {error}"
            trace = "".join(traceback.format_exception(error))
        return Result(case.name, outcome, detail, time.perf_counter() - start, trace)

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
        if self.decomposed:
            return "decomposed", "\n".join(dict.fromkeys(self.decomposed))
        return "passed", ""


def _place(error: BaseException) -> str:
    """The backend's innermost line, and the one that raised if that is another. The backend is the
    first package on the stack that is not Ferrule, NumPy or Python's own."""
    frames = [*traceback.walk_tb(error.__traceback__)]
    if error.__cause__:  # Ferrule rewords some of a backend's errors.
        frames += traceback.walk_tb(error.__cause__.__traceback__)
    places = []
    for frame, line in frames:
        path = Path(frame.f_code.co_filename)  # With its folder: it is often an `__init__.py`.
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        places.append((package, f"{Path(path.parent.name, path.name)}:{line}"))
    backend = next((package for package, _ in places if package not in _NO_BACKEND), None)
    raised = places[-1][1]
    own = dict(places).get(backend, raised)
    return own if own == raised else f"{own}, raised in {raised}"


def _adopted(backend: Backend) -> loading.Plugin:
    if isinstance(backend, type):
        raise InputError(f"The suite takes a Backend, not its class. Pass {backend.__name__}().")
    if not hasattr(backend, "name"):
        raise InputError(f"The suite takes a name, a device id or a Backend, not {backend!r:.60}.")
    try:
        return loading.adopt(backend)
    except BackendError as error:
        raise BackendError(f"The {backend.name} backend is unavailable. {error}") from error
