"""Whether this machine may have a GPU, told without loading a driver."""

from __future__ import annotations

import glob
import sys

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


def may_have_gpu() -> bool:
    """False only on Linux, when no GPU driver has a device file."""
    return sys.platform != "linux" or any(map(glob.glob, _NODES))
