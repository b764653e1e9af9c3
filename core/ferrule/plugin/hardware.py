"""What a backend may want to know before it loads a driver."""

from __future__ import annotations

import glob
import os
import sys

from ferrule.errors import BackendError

_NODES = (
    *("/dev/dri/renderD*", "/dev/kfd", "/dev/nvidiactl", "/dev/nvmap"),
    *(
        "/dev/kgsl-3d0",
        "/dev/mali0",
        "/dev/galcore",
        "/dev/pvr_sync",
    ),  # Those of phones and boards.
    "/dev/dxg",  # WSL.
)

_started: dict[str, int] = {}


def may_have_gpu() -> bool:
    """False only on Linux, when no GPU driver has a device file."""
    return sys.platform != "linux" or any(map(glob.glob, _NODES))


def refuse_if_forked(driver: str) -> None:
    """For a driver whose threads a fork would lose. Call it before each use that could be first."""
    if _started.setdefault(driver, os.getpid()) != os.getpid():
        raise BackendError(
            f"{driver} was started before this process was forked, and does not survive that. "
            "Start child processes with 'spawn'."
        )
