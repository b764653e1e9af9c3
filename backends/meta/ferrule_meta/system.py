"""Calls to Linux: where this process runs, and giving up its core."""

from __future__ import annotations

import ctypes
import os
import platform
from typing import NamedTuple

yield_core = ctypes.CDLL(None).sched_yield
"""Unlike `os.sched_yield` in Python 3.11, it lets go of the GIL."""


class Seat(NamedTuple):
    """Where a member runs."""

    machine: str
    cores: frozenset[int]


def seat() -> Seat:
    return Seat(platform.node(), frozenset(os.sched_getaffinity(0)))
