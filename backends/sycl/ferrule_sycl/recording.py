"""A segment as a list of submissions whose arguments are packed once. A replay runs no Python for
each launch."""

from __future__ import annotations

import collections
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from typing import cast

import numpy as np

from ferrule.kernelkit import Launch, Segment, View
from ferrule_sycl import api
from ferrule_sycl.commands import Queue
from ferrule_sycl.programs import kernel_for

Address = Callable[[View | None], int]
"""Gives that of a view, or for None that of the fault report."""


class SyclRecording:
    def __init__(self, queue: Queue, segment: Segment, address: Address, table: int) -> None:
        self._queue = queue
        self._segment = segment
        self._bound = [_Bound(launch, address, table) for launch in segment.launches]
        self._kernels = [kernel_for(queue.adapter, launch) for launch in segment.launches]
        # Of each launch: its threads in all, and in one work group.
        self._ranges = np.ones((len(self._bound), 2, 3), np.uint64)
        self._ranges[:, 1, 0] = [launch.threads for launch in segment.launches]
        self._calls = self._calls_on(queue)

    def resize(self, extents: Sequence[int]) -> None:
        """A work group with nothing to do returns at once, so an empty launch is given one."""
        groups = np.maximum(np.array(self._segment.groups(extents), np.uint64), 1)
        self._ranges[:, 0, 0] = groups * self._ranges[:, 1, 0]

    def replay(self) -> None:
        _drop(self._submit(self._calls))

    def time(self) -> list[tuple[float, float]]:
        """On a queue of its own, since keeping times slows every launch."""
        lib, timed = api.lib(), Queue(self._queue.adapter, timed=True)
        self._queue.wait()
        try:
            events = self._submit(self._calls_on(timed))
        finally:
            timed.wait()
        starts = [lib.DPCTLEvent_GetProfilingInfoStart(event) for event in events]
        ends = [lib.DPCTLEvent_GetProfilingInfoEnd(event) for event in events]
        _drop(events)
        return [((a - starts[0]) / 1e9, (b - a) / 1e9) for a, b in zip(starts, ends, strict=True)]

    def _calls_on(self, queue: Queue) -> list[tuple[object, ...]]:
        """The arguments of `DPCTLQueue_SubmitNDRange`, in the types that ctypes takes fastest."""
        calls: list[tuple[object, ...]] = []
        for kernel, bound, ranges in zip(self._kernels, self._bound, self._ranges, strict=True):
            head = kernel, queue.ref, bound.values.ctypes.data, bound.kinds.ctypes.data
            sizes = *(c_void_p(each.ctypes.data) for each in ranges), c_size_t(1)
            count = c_size_t(len(bound.kinds))
            calls.append((*map(c_void_p, head), count, *sizes, None, c_size_t(0)))
        return calls

    def _submit(self, calls: list[tuple[object, ...]]) -> list[int]:
        submitted = itertools.starmap(api.lib().DPCTLQueue_SubmitNDRange, calls)
        events = list(itertools.takewhile(bool, submitted))
        if len(events) < len(calls):
            _drop(events)
            self._queue.refuse(f"the kernel {self._segment.launches[len(events)].kernel.name}")
        return events


class _Bound:
    """A launch's arguments as dpctl takes them: pointers as they are, and numbers by address. A
    `Shared` has its kernel's depth, unless there is a parameter `board_words`."""

    def __init__(self, launch: Launch, address: Address, table: int) -> None:
        fields = launch.kernel.fields
        given = dict(zip((field.name for field in fields), launch.arguments, strict=True))
        self._numbers = np.zeros(len(fields), np.uint32)
        packed = [(api.POINTER, table)]
        for place, (field, argument) in enumerate(zip(fields, launch.arguments, strict=True)):
            if field.kind == "Shared":
                usual = launch.threads * launch.kernel.shared_depth
                words = cast("int", given.get("board_words", usual))
                packed.append((api.LOCAL_MEMORY, _local_memory(4 * words)))
            elif argument is None or isinstance(argument, View):
                packed.append((api.POINTER, address(argument)))
            elif field.kind != "Constant":
                real = field.kind == "float"
                struct.pack_into("f" if real else "I", self._numbers.data, 4 * place, argument)
                where = self._numbers.ctypes.data + 4 * place
                packed.append((api.FLOAT32 if real else api.UINT32, where))
        self.kinds = np.array([kind for kind, _ in packed], np.int32)
        self.values = np.array([value for _, value in packed], np.uint64)


@functools.cache
def _local_memory(nbytes: int) -> int:
    """It only holds the number."""
    return int(api.lib().DPCTLWorkGroupMemory_Create(nbytes))


def _drop(events: Sequence[int]) -> None:
    collections.deque(map(api.lib().DPCTLEvent_Delete, events), maxlen=0)
