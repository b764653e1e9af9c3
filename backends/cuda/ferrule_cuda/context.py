"""A GPU's primary context, one stream on it, and the lifetime of all that is made there."""

from __future__ import annotations

import itertools
import os
import threading
import weakref

from ferrule.plugin import BackendError
from ferrule_cuda.adapters import Adapter
from ferrule_cuda.api import Handle, attempt, call, driver

_process = os.getpid()
"""Kept here, since asking would cost a step a dozen system calls."""


def _forked() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_forked)


class Context:
    """Calls are made inside `with context`, which leaves the thread's current context as it was.

    An object is destroyed with its Python owner or by `close`, whichever is first, and never while
    the device may be using it. The collector may ask for that from any thread.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._lock = threading.RLock()
        self._process = _process
        self._serials = itertools.count()
        self._owned: dict[int, tuple[str, Handle]] = {}
        self._open = True
        doing = f"opening {adapter.name}"
        self._handle = call("cuDevicePrimaryCtxRetain", adapter.handle, doing=doing)
        try:
            with self:
                # It must not wait for what other libraries put on the default stream.
                flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
                self.stream = call("cuStreamCreate", flags, doing=doing)
        except BaseException:
            attempt("cuDevicePrimaryCtxRelease", adapter.handle)
            raise
        held = self._process, adapter.handle, self._handle, self.stream
        self._shut = weakref.finalize(self, _shut, *held)
        self._shut.atexit = False

    def __enter__(self) -> None:
        self.check()
        call("cuCtxPushCurrent", self._handle, doing="taking up its context")

    def __exit__(self, *exception: object) -> None:
        attempt("cuCtxPopCurrent")

    def check(self) -> None:
        """Pinned memory is gone too, both after `close` and in a forked child."""
        if not self._open:
            raise BackendError("This CUDA device is closed.")
        if _process != self._process:
            raise BackendError("A CUDA device does not survive a fork.")

    def adopt(self, owner: object, handle: Handle, destroy: str) -> Handle:
        serial = next(self._serials)
        self._owned[serial] = destroy, handle
        weakref.finalize(owner, self._destroy, serial).atexit = False
        return handle

    def close(self) -> None:
        self._open = False
        if _process == self._process:
            with self._lock:
                for serial in reversed(list(self._owned)):
                    self._destroy(serial)
                self._shut()

    def _destroy(self, serial: int) -> None:
        if _process != self._process:  # A driver's threads and locks do not survive a fork.
            return
        with self._lock:
            if owned := self._owned.pop(serial, None):
                _when_idle(self._handle, self.stream, *owned)


def _when_idle(context: Handle, stream: Handle, destroy: str, handle: Handle) -> None:
    if attempt("cuCtxPushCurrent", context):
        try:
            attempt("cuStreamSynchronize", stream)
            attempt(destroy, handle)
        finally:
            attempt("cuCtxPopCurrent")


def _shut(process: int, device: Handle, context: Handle, stream: Handle) -> None:
    if _process == process:
        _when_idle(context, stream, "cuStreamDestroy", stream)
        attempt("cuDevicePrimaryCtxRelease", device)
