"""A guard for drivers that do not survive a fork."""

from __future__ import annotations

import os

from ferrule.errors import BackendError

_started: dict[str, int] = {}


def refuse_if_forked(driver: str) -> None:
    """For a driver whose threads a fork would lose. Call it before each use that could be first."""
    if _started.setdefault(driver, os.getpid()) != os.getpid():
        raise BackendError(
            f"{driver} was started before this process was forked, and does not survive that. "
            "Start child processes with 'spawn'."
        )
