"""What the operating system says of where this process runs."""

from __future__ import annotations

import os
import platform
from typing import NamedTuple


class Seat(NamedTuple):
    """Where a member runs."""

    machine: str
    cores: frozenset[int]


def seat() -> Seat:
    return Seat(platform.node(), frozenset(os.sched_getaffinity(0)))
