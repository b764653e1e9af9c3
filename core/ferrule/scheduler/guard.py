"""Lets one caller at a time at a scheduler, and turns every way to hang on it into an error."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ferrule.errors import FerruleError

P = ParamSpec("P")
T = TypeVar("T")


class Guard:
    def __init__(self, subject: str, release: Callable[[], None]) -> None:
        self._subject = subject
        self._release = release
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._busy = False
        self._closed = False

    def check(self) -> None:
        if self._closed:
            raise FerruleError(f"This {self._subject} is closed.")
        if os.getpid() != self._process:
            raise FerruleError(
                f"This {self._subject} belongs to process {self._process}, and its threads and "
                "devices do not survive a fork. Load it again in the child."
            )

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.check()  # In a forked child, the lock may be held by a thread that is not there.
        with self._lock:
            self.check()
            if self._busy:
                raise FerruleError(
                    f"A signal handler cannot use the {self._subject} it interrupted."
                )
            try:
                self._busy = True
                return function(*args, **kwargs)
            finally:
                self._busy = False
                if self._closed:
                    self._release()

    def close(self) -> None:
        """Waits for another thread's call to end. From a signal handler, it leaves the release to
        the call that it interrupted."""
        self._closed = True
        if os.getpid() == self._process:
            with self._lock:
                if not self._busy:
                    self._release()
