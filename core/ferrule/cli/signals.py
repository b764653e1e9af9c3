"""Lets a command that writes a file clean up when it is told to end."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from ferrule.system import ENDING_SIGNALS


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Left alone, SIGTERM and SIGHUP end the process at once, and a partial file would stay."""
    fatal = [number for number in ENDING_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
