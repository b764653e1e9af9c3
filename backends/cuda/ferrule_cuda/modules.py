"""Turns the shipped PTX into this GPU's own code, a unit at a time and when it is first needed."""

from __future__ import annotations

import ctypes
import hashlib
from pathlib import Path

from ferrule.kernelkit.cache import BinaryCache
from ferrule.kernelkit.variants import Entry
from ferrule.plugin import BackendError, DeviceLostError, OutOfMemoryError
from ferrule_cuda.api import Handle, attempt, call, driver
from ferrule_cuda.context import Context
from ferrule_cuda.features import ARCHITECTURES, ptx_name


class Modules:
    def __init__(self, context: Context, folder: Path, architecture: int) -> None:
        self._context = context
        self._folder = folder
        self._architecture = max(x for x in ARCHITECTURES if x <= architecture)
        self._cache = BinaryCache("cuda")
        self._modules: dict[str, Handle] = {}
        self._functions: dict[Entry, Handle] = {}

    def function(self, unit: str, entry: Entry) -> Handle:
        """Inside `with context`."""
        if entry not in self._functions:
            if unit not in self._modules:
                loaded = self._load(unit)
                self._modules[unit] = self._context.adopt(self, loaded, "cuModuleUnload")
            wanted = self._modules[unit], entry.name.encode()
            doing = f"loading the kernel {entry.name}"
            self._functions[entry] = call("cuModuleGetFunction", *wanted, doing=doing)
        return self._functions[entry]

    def _load(self, unit: str) -> Handle:
        path, adapter = self._folder / ptx_name(unit, self._architecture), self._context.adapter
        try:
            ptx = path.read_bytes()
        except OSError as error:
            raise BackendError(
                f"Cannot read {path}: {error.strerror}. Reinstall Ferrule."
            ) from None
        digest, doing = hashlib.sha256(ptx).hexdigest(), f"loading {path.name}"
        key = f"{adapter.name} sm_{adapter.features.architecture} {adapter.driver_version} {digest}"
        if cubin := self._cache.load(key):
            try:
                return call("cuModuleLoadData", cubin, doing=doing)
            except (OutOfMemoryError, DeviceLostError):
                raise
            except BackendError:
                pass  # Two releases of the driver may give the same version.
        cubin = _link(ptx, path.name)
        module = call("cuModuleLoadData", cubin, doing=doing)
        self._cache.save(key, cubin)
        return module


def _link(ptx: bytes, name: str) -> bytes:
    """The driver would compile PTX at loading too, but only its linker hands back the result."""
    doing, text, kind = f"compiling {name}", ptx + b"\0", driver.CUjitInputType.CU_JIT_INPUT_PTX
    state = call("cuLinkCreate", 0, [], [], doing=doing)
    try:
        call("cuLinkAddData", state, kind, text, len(text), name.encode(), 0, [], [], doing=doing)
        address, nbytes = call("cuLinkComplete", state, doing=doing)
        return ctypes.string_at(address, nbytes)
    finally:
        attempt("cuLinkDestroy", state)
