"""Replays a lowered program: recorded once, and again only when a buffer is replaced."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.ir import Dim
from ferrule.kernelkit.contract import Segment
from ferrule.kernelkit.launch import Launch, Size, View, into_waves
from ferrule.kernelkit.lowering import Loop
from ferrule.kernelkit.stream import Replay, StreamDriver
from ferrule.plugin import Buffer, KernelTime


@dataclass(frozen=True)
class _Repeat:
    loop: Loop
    parts: Sequence[Segment | _Repeat]


class Scratch:
    """A device's executables take turns, so one buffer of the largest size serves them all."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.buffer: Buffer

    def reserve(self, nbytes: int, allocate: Callable[[int], Buffer]) -> None:
        if self.nbytes < nbytes:
            self.buffer, self.nbytes = allocate(nbytes), nbytes


class Launcher:
    """The host counts a loop's steps, which costs it one small read; kernels do all the rest."""

    def __init__(
        self,
        driver: StreamDriver,
        steps: Sequence[Launch | Loop],
        dims: Sequence[Dim],
        results: Sequence[tuple[View, Size]],
        scratch: Scratch,
    ) -> None:
        self._driver = driver
        self._parts = _parts(steps, dims, results)
        self._scratch = scratch
        self._bound: list[weakref.ref[Buffer]] = []
        self._recordings: dict[Segment, Replay] = {}

    def run(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> None:
        for _, recording in self._recorded(buffers):
            recording.replay(extents)

    def profile(self, buffers: Sequence[Buffer], extents: Sequence[int]) -> list[KernelTime]:
        times, origin = [], None
        for segment, recording in self._recorded(buffers):
            now = time.perf_counter()
            origin = origin or now
            timed = zip(segment.launches, recording.time(extents), strict=True)
            for launch, (start, seconds) in timed:
                start += now - origin
                times.append(KernelTime(launch.kernel.name, launch.node, start, seconds))
        return times

    def _recorded(self, buffers: Sequence[Buffer]) -> Iterator[tuple[Segment, Replay]]:
        # Held weakly, or an idle plan would keep the cache or scratch that another has outgrown.
        buffers = *buffers, self._scratch.buffer
        bound = list(map(weakref.ref, buffers))
        if bound != self._bound:
            self._recordings.clear()
            self._bound = bound
        for segment in _unrolled(self._parts, buffers):
            if segment not in self._recordings:
                self._recordings[segment] = self._driver.record(segment, buffers)
            yield segment, self._recordings[segment]


def _parts(
    steps: Sequence[Launch | Loop], dims: Sequence[Dim], results: Sequence[tuple[View, Size]]
) -> list[Segment | _Repeat]:
    parts: list[Segment | _Repeat] = []
    launches: list[Launch] = []
    for step in steps:
        if isinstance(step, Launch):
            launches.append(step)
            continue
        if launches:
            parts.append(Segment(into_waves(launches), dims, ()))
        parts.append(_Repeat(step, _parts(step.body, dims, ())))
        launches = []
    if launches:
        parts.append(Segment(into_waves(launches), dims, results))
    return parts


def _unrolled(parts: Sequence[Segment | _Repeat], buffers: Sequence[Buffer]) -> Iterator[Segment]:
    for part in parts:
        if isinstance(part, Segment):
            yield part
            continue
        loop, count = part.loop, np.zeros(1, np.int32)
        loop.count.holder(buffers).read(loop.count.offset, count.view(np.uint8))
        for step in range(min(int(count[0]), loop.limit)):
            index = np.array([step], np.int32).view(np.uint8)
            loop.index.holder(buffers).write(loop.index.offset, index)
            yield from _unrolled(part.parts, buffers)
