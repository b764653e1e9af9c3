"""Gives a driver's objects back when their Python owners go."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial


def finalizer(owner: object, free: Callable[..., object], *held: object) -> Callable[[], object]:
    """Calls `free(*held)` once: when `owner` goes, or when the result is called. It does nothing at
    exit, nor in a forked child, where a driver's threads and locks are gone."""
    process = os.getpid()
    made = weakref.finalize(owner, lambda: free(*held) if os.getpid() == process else None)
    made.atexit = False
    return made


class Owned:
    """What is made on one device. Each object is destroyed with its owner or by `close`, whichever
    is first. The collector may ask for that from any thread, so it is done under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._serials = itertools.count()
        self._alive: dict[int, Callable[[], object]] = {}

    def add(self, owner: object, destroy: Callable[..., object], *held: object) -> None:
        serial = next(self._serials)
        self._alive[serial] = partial(destroy, *held)
        finalizer(owner, self._destroy, serial)

    def close(self) -> None:
        """The newest goes first."""
        with self.lock:
            for serial in reversed(list(self._alive)):
                self._destroy(serial)

    def _destroy(self, serial: int) -> None:
        with self.lock:
            if destroy := self._alive.pop(serial, None):
                destroy()
