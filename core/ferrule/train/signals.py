"""Puts off Ctrl-C and its like until a run has been saved."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from ferrule.system import ENDING_SIGNALS

_ECHO_SECONDS = 1.0
"""Launchers pass on a signal that the whole process group has had, so one often comes twice."""


class Interrupted(BaseException):
    pass


class Signals:
    def __init__(self) -> None:
        self.caught: int | None = None
        self._when = 0.0

    def check(self) -> None:
        if self.caught is not None:
            raise Interrupted

    def handle(self, number: int, _: object) -> None:
        if self.caught is None:
            self.caught, self._when = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Only the main thread gets signals. One that is ignored, as under nohup, stays so."""
        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, *ENDING_SIGNALS) if main else ()
        before = {
            number: signal.signal(number, self.handle)
            for number in numbers
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def deliver(self) -> None:
        """To the handler that it was kept from."""
        if self.caught is not None:
            signal.raise_signal(self.caught)
