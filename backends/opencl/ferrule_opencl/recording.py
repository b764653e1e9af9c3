"""A segment as a list of kernels, each with its arguments already set."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ferrule.kernelkit import Launch, Segment, View
from ferrule.plugin import ALIGNMENT
from ferrule_opencl.api import cl

_EARLY_LAUNCHES = 16
"""Some drivers start nothing until a flush. The device works on these while the rest are queued."""

Enqueued = tuple[cl.CommandQueue, cl.Kernel, tuple[int], tuple[int]]


class OpenclRecording:
    """Launches are sized anew when the extents change, so none has a surplus work group."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        segment: Segment,
        kernels: Sequence[cl.Kernel],
        pending: list[cl.Event],
    ) -> None:
        """`pending` gets the events that show whether a replay failed."""
        self._pending = pending
        self._queue = queue
        self._segment = segment
        self._kernels = kernels
        self._groups: list[int] = []
        self._calls: list[Enqueued] = []

    def resize(self, extents: Sequence[int]) -> None:
        self._groups = self._segment.groups(extents)
        self._calls = [call for call in self._sized(self._queue) if call[2][0]]

    def replay(self) -> None:
        for calls in (self._calls[:_EARLY_LAUNCHES], self._calls[_EARLY_LAUNCHES:]):
            events = itertools.starmap(cl.enqueue_nd_range_kernel, calls)
            self._pending += collections.deque(events, maxlen=1)
            self._queue.flush()

    def time(self) -> list[tuple[float, float]]:
        """On a queue of its own, since keeping times slows some drivers down."""
        self._queue.finish()
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        queue = cl.CommandQueue(self._queue.context, properties=profiling)
        calls = self._sized(queue)
        events = [cl.enqueue_nd_range_kernel(*call) if call[2][0] else None for call in calls]
        queue.finish()
        origin, times = next((event.profile.start for event in events if event), 0), []
        start = end = origin
        for event in events:
            start, end = (event.profile.start, event.profile.end) if event else (end, end)
            times.append(((start - origin) / 1e9, (end - start) / 1e9))
        return times

    def _sized(self, queue: cl.CommandQueue) -> Iterator[Enqueued]:
        sized = zip(self._kernels, self._segment.launches, self._groups, strict=True)
        return ((queue, kernel, (groups * x.threads,), (x.threads,)) for kernel, x, groups in sized)


def arguments(
    launch: Launch, places: Sequence[int], find: Callable[[View], cl.Buffer], fault: cl.Buffer
) -> Iterator[cl.Buffer | np.uint32 | np.float32]:
    """Those at `places`, as `source.py` declares them."""
    for argument in (launch.arguments[place] for place in places):
        if argument is None:
            yield fault
        elif isinstance(argument, View):
            yield from (find(argument), np.uint32(argument.offset // ALIGNMENT))
        else:
            yield np.float32(argument) if isinstance(argument, float) else np.uint32(argument)
