"""A GPU's primary context, one stream on it, and the lifetime of all that is made there."""

from __future__ import annotations

from ferrule.kernelkit.lifetimes import Owned
from ferrule_cuda.adapters import Adapter
from ferrule_cuda.api import Handle, attempt, call, driver


class Context:
    """Calls are made inside `with context`, which leaves the thread's current context as it was.

    An object is never destroyed while the device may be using it.
    """

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._owned = Owned()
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
        self._owned.add(self, _shut, adapter.handle, self._handle, self.stream)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self._handle, doing="taking up its context")

    def __exit__(self, *exception: object) -> None:
        attempt("cuCtxPopCurrent")

    def adopt(self, owner: object, handle: Handle, destroy: str) -> Handle:
        self._owned.add(owner, self._destroy, destroy, handle)
        return handle

    def close(self) -> None:
        self._owned.close()

    def _destroy(self, destroy: str, handle: Handle) -> None:
        attempt_in(self._handle, ("cuStreamSynchronize", self.stream), (destroy, handle))


def attempt_in(context: Handle, *calls: tuple[str, Handle]) -> None:
    """For giving things back, from any thread."""
    if attempt("cuCtxPushCurrent", context):
        try:
            for function, handle in calls:
                attempt(function, handle)
        finally:
            attempt("cuCtxPopCurrent")


def _shut(device: Handle, context: Handle, stream: Handle) -> None:
    attempt_in(context, ("cuStreamSynchronize", stream), ("cuStreamDestroy", stream))
    attempt("cuDevicePrimaryCtxRelease", device)
