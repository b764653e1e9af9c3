"""Copies between the streams of two open devices, in which the host waits for nothing.

The lender copies the bytes to a snapshot, and each borrower copies them from there. Events order
the streams: a borrower waits until the snapshot is filled, and the lender, before it fills the
snapshot again, until each borrower has read it. An event only ever stands for work that is already
queued, so no two streams can wait for each other.

Nothing here is locked. A snapshot is in the lender's pool or in one loan, never both, and a loan
is held by all who may still fetch it.
"""

from __future__ import annotations

import collections
import os
import weakref

from ferrule.kernelkit.lifetimes import finalizer
from ferrule.plugin import BackendError, DeviceInfo
from ferrule_cuda.api import Handle, attempt, call, driver
from ferrule_cuda.context import Context, attempt_in

SWITCH = "FERRULE_CUDA_PEER"

_SMALLEST = 4096
_DOING = "copying between devices"


class _Event:
    """It keeps its GPU's context alive, so it may outlive the device that made it."""

    def __init__(self, context: Context) -> None:
        self.gpu = context.adapter.handle
        self.primary = call("cuDevicePrimaryCtxRetain", self.gpu, doing=_DOING)
        try:
            flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self.handle = call("cuEventCreate", flags, doing=_DOING)
        except BaseException:
            attempt("cuDevicePrimaryCtxRelease", self.gpu)
            raise
        finalizer(self, _destroy, self.gpu, self.primary, self.handle)


def _destroy(gpu: Handle, primary: Handle, event: Handle) -> None:
    attempt_in(primary, ("cuEventDestroy", event))
    attempt("cuDevicePrimaryCtxRelease", gpu)


class _Snapshot:
    """No device owns it, since the lender and the borrowers may close in any order."""

    def __init__(self, context: Context, nbytes: int) -> None:
        self.ordinal = context.adapter.index
        self.filled = _Event(context)
        self.fetched: dict[object, _Event] = {}
        """By borrower."""
        self.address = call("cuMemAlloc", nbytes, doing=f"allocating {nbytes:,} bytes to lend")
        finalizer(self, _free, self.address, self.filled, self.fetched)


def _free(address: Handle, filled: _Event, fetched: dict[object, _Event]) -> None:
    for event in (filled, *fetched.values()):
        attempt_in(event.primary, ("cuEventSynchronize", event.handle))
    attempt_in(filled.primary, ("cuMemFree", address))


class Loan:
    """With its last reference every fetch has been queued, so its snapshot goes to the pool."""

    def __init__(
        self, snapshot: _Snapshot, nbytes: int, pool: collections.deque[_Snapshot]
    ) -> None:
        self.snapshot = snapshot
        self.nbytes = nbytes
        weakref.finalize(self, _give_back, snapshot, weakref.ref(pool)).atexit = False


def _give_back(snapshot: _Snapshot, pool: weakref.ref[collections.deque[_Snapshot]]) -> None:
    if (kept := pool()) is not None:
        kept.append(snapshot)


class Peers:
    """One device's side. Its calls but `close` are made inside `with context`."""

    def __init__(self, context: Context) -> None:
        given = os.environ.get(SWITCH, "").strip()
        if given not in ("", "0", "1"):
            raise BackendError(f"{SWITCH} is {given!r}. It takes 0, for no peer copies, or 1.")
        self._enabled = given != "0"
        self._context = context
        self._identity = object()
        self._pools = collections.defaultdict[int, collections.deque[_Snapshot]](collections.deque)
        """By size, which is a power of two."""

    def reaches(self, other: DeviceInfo) -> bool:
        adapter, doing = self._context.adapter, "looking for peers"
        if not self._enabled or other.backend != "cuda":
            return False
        if other.index == adapter.index:
            return True
        gpu = call("cuDeviceGet", other.index, doing=doing)
        return bool(call("cuDeviceCanAccessPeer", adapter.handle, gpu, doing=doing))

    def lend(self, address: int, nbytes: int) -> Loan:
        size, stream = max(1 << (nbytes - 1).bit_length(), _SMALLEST), self._context.stream
        pool = self._pools[size]
        snapshot = pool.popleft() if pool else _Snapshot(self._context, size)
        loan = Loan(snapshot, nbytes, pool)
        for event in snapshot.fetched.values():
            call("cuStreamWaitEvent", stream, event.handle, 0, doing=_DOING)
        call("cuMemcpyDtoDAsync", snapshot.address, address, nbytes, stream, doing=_DOING)
        call("cuEventRecord", snapshot.filled.handle, stream, doing=_DOING)
        return loan

    def fetch(self, address: int, loan: Loan) -> None:
        snapshot, stream = loan.snapshot, self._context.stream
        lender, local = snapshot.filled.primary, snapshot.ordinal == self._context.adapter.index
        if (fetched := snapshot.fetched.get(self._identity)) is None:
            fetched = snapshot.fetched[self._identity] = _Event(self._context)
            if not local:
                # It may be on already, or the GPU may have too many peers. In that case the
                # driver sends the copy through the host, which is slower and as right.
                attempt("cuCtxEnablePeerAccess", lender, 0)
        call("cuStreamWaitEvent", stream, snapshot.filled.handle, 0, doing=_DOING)
        if local:
            call("cuMemcpyDtoDAsync", address, snapshot.address, loan.nbytes, stream, doing=_DOING)
        else:
            ends = address, fetched.primary, snapshot.address, lender
            call("cuMemcpyPeerAsync", *ends, loan.nbytes, stream, doing=_DOING)
        call("cuEventRecord", fetched.handle, stream, doing=_DOING)

    def close(self) -> None:
        self._pools.clear()
