"""The job's ranks, and how to wait for one without hanging or burning a core."""

from __future__ import annotations

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ferrule.plugin import BackendError, InputError
from ferrule_meta.system import yield_core

if TYPE_CHECKING:
    from mpi4py import MPI

_TIMEOUT = "FERRULE_MPI_TIMEOUT"
_SPIN_SECONDS = 0.02
"""Longer than the pause between two steps, or than a member usually waits in one."""
_LONGEST_NAP = 0.005
_ABORT_SECONDS = 3


class World:
    def __init__(self) -> None:
        self.timeout = _timeout()
        self._ranks = _start(self.timeout)
        self.rank, self.size = self._ranks.Get_rank(), self._ranks.Get_size()

    def channel(self) -> MPI.Intracomm:
        """A communicator of its own. Every rank must ask for as many."""
        from mpi4py import MPI

        channel, request = self._ranks.Idup()
        self.wait(request.Test, "another rank")
        channel.Set_errhandler(MPI.ERRORS_ARE_FATAL)
        return channel

    def wait(self, done: Callable[[], object], late: str, patience: float = 1) -> None:
        """Polls, since MPI's own waits spin and have no limit. `late` names whom it waits for, and
        the job ends after `patience` times the timeout."""
        waited, last = 0.0, time.monotonic()
        while not done():
            if waited < _SPIN_SECONDS:
                yield_core()
            else:
                time.sleep(min(waited / 100, _LONGEST_NAP))
            now = time.monotonic()
            waited, last = waited + min(now - last, 1), now  # The whole job may have been paused.
            if waited > patience * self.timeout:
                self.give_up(late, patience)

    def give_up(self, late: str, patience: float = 1) -> NoReturn:
        try:
            _complain(f"Rank {self.rank} has heard nothing from {late}", patience * self.timeout)
            time.sleep(0.2)  # An abort may overtake the message.
        finally:
            signal.alarm(_ABORT_SECONDS)  # An abort hangs if it cannot reach the launcher.
            self._ranks.Abort(1)


def _complain(silence: str, timeout: float) -> None:
    print(
        f"error: {silence} for {timeout:g} seconds, so the job ends. Check its host and the "
        f"network; if it is only slow, raise {_TIMEOUT}.",
        file=sys.stderr,
        flush=True,
    )


def _timeout() -> float:
    given = os.environ.get(_TIMEOUT) or "60"
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= 1e6:
        raise InputError(f"{_TIMEOUT} must be from 1 to 1000000 seconds, not {given!r:.40}.")
    return seconds


def _start(timeout: float) -> MPI.Intracomm:
    def expire() -> None:
        _complain("Another rank has not started", timeout)
        os._exit(1)

    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise BackendError(
            f"This process is one of an MPI job's, but MPI cannot be loaded: {error}. "
            "Install Ferrule's mpi extra on every host."
        ) from None
    if not MPI.Is_initialized():
        alarm = threading.Timer(timeout, expire)
        alarm.start()
        try:  # It waits for every rank, and mpi4py would hold the GIL while it did.
            start = ctypes.CDLL(MPI.__file__).MPI_Init_thread
            start(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
        finally:
            alarm.cancel()
    if MPI.COMM_WORLD.Get_size() == 1:
        raise BackendError(
            "MPI sees none of the job's other ranks, so the launcher belongs to another MPI than "
            f"the library, {MPI.get_vendor()[0]}. Use the mpiexec that came with it."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise BackendError("MPI was started without MPI_THREAD_MULTIPLE, which Ferrule needs.")
    return MPI.COMM_WORLD
