"""Calls to Linux: for memory, and for what it says of this process's share of the machine."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def map_zeros(nbytes: int, huge: bool) -> mmap.mmap:
    """They cost nothing until they are touched."""
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def cpu_name() -> str:
    for line in _read(_ROOT / "proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def memory_bytes(root: Path = _ROOT) -> int:
    """Physical memory, or the cgroup's limit if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for _, limit in _memory_limits(root))])


def free_bytes(root: Path = _ROOT) -> int:
    """What could be taken without swapping. Cached files count as free."""
    available = _counters(root / "proc/meminfo").get("MemAvailable:")
    free = [memory_bytes(root) if available is None else available * 1024]
    for group, limit in _memory_limits(root):
        used = _counters(group / "memory.stat")  # The second names are version 1's.
        held = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
        free.append(max(0, limit - sum(used.get(name, 0) for name in held)))
    return min(free)


def default_threads(root: Path = _ROOT) -> int:
    """One for each core that this process may run on, within its cgroup's quota.

    Hardware threads of one core count once, since they share its vector units.
    """
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    counts = [len({_read(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})]
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not period:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit():  # No limit is "max" in version 2, and -1 in version 1.
            counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            yield group, int(limit)


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, all of whose limits bind it.

    A container often has its own group mounted at the top, where the ancestors end.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = PurePosixPath(name.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
