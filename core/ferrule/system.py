"""The core's calls to the operating system that Python does not make portable.

They are written for Linux. A port changes this file, and the `system` file of each backend.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import mmap
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
"""Those by which a process is asked to end, Ctrl-C apart."""

OWN_GROUP: dict[str, Any] = {"start_new_session": True}
"""Arguments of `Popen` that make the child a `ProcessGroup`, out of reach of Ctrl-C."""

_GPU_FILES = (
    *("/dev/dri/renderD*", "/dev/kfd", "/dev/nvidiactl", "/dev/nvmap"),
    *("/dev/kgsl-3d0", "/dev/mali0", "/dev/galcore", "/dev/pvr_sync"),  # Phones and boards.
    "/dev/dxg",  # WSL.
)

# Nothing is ever written to its input, so `read` returns only when this process has died.
_WATCHDOG = 'read _; kill -s KILL -- "-$0"'


def may_have_gpu() -> bool:
    """False only on Linux, when no GPU driver has a device file."""
    return sys.platform != "linux" or any(map(glob.glob, _GPU_FILES))


def cores() -> int:
    """How many this process may run on."""
    return len(os.sched_getaffinity(0))


def after_fork(callback: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=callback)


def drop_pages(mapping: mmap.mmap, start: int, stop: int) -> None:
    """Takes a range of a mapped file out of this process's memory. It stays readable."""
    start -= start % mmap.PAGESIZE
    mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


@contextlib.contextmanager
def locked(file: IO[bytes], *, wait: bool) -> Iterator[None]:
    """Raises BlockingIOError if another has the file, and it is not to wait."""
    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a child was forked.


@dataclass(frozen=True)
class ProcessGroup:
    """A child that was started with `OWN_GROUP`, and its descendants."""

    leader: int

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def is_gone(self) -> bool:
        """Ask only once the leader has been waited for."""
        # A container's first process inherits the orphans, and nothing else would reap them.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-self.leader, os.WNOHANG)[0]:
                pass
        return not self._signal(0)

    @contextlib.contextmanager
    def tied(self) -> Iterator[None]:
        """Meanwhile it dies with this process, however that ends."""
        with subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(self.leader)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            **OWN_GROUP,
        ) as watchdog:
            try:
                yield
            finally:
                watchdog.kill()

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self.leader, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True
