"""A segment as one CUDA graph, which is never updated: each launch is sized for its limit, and
reads the run-time lengths from a small table on the device."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from ferrule.kernelkit import Launch, Segment, View
from ferrule_cuda.api import Handle, attempt, call, driver
from ferrule_cuda.context import Context
from ferrule_cuda.modules import Modules
from ferrule_cuda.source import locate

_DOING = "building a graph"


class CudaRecording:
    """`address` gives a view's, or that of the fault report for None."""

    def __init__(
        self,
        context: Context,
        modules: Modules,
        segment: Segment,
        address: Callable[[View | None], int],
        table: int,
    ) -> None:
        def word(argument: View | int | float | None) -> int:
            if argument is None or isinstance(argument, View):
                return address(argument)
            packed = struct.pack("<f" if isinstance(argument, float) else "<I", argument)
            return int.from_bytes(packed, "little")

        def bound(launch: Launch) -> _Bound:
            unit, entry = locate(launch)
            words = [table, *(word(launch.arguments[place]) for place in entry.passed)]
            return _Bound(modules.function(unit, entry), launch, words)

        self._context = context
        self._waves = [[bound(launch) for launch in wave] for wave in segment.waves]
        self._graph = _Graph(context, self._waves, timed=False)

    def resize(self, extents: Sequence[int]) -> None:
        """The table is all that changes."""

    def replay(self) -> None:
        call("cuGraphLaunch", self._graph.handle, self._context.stream, doing="starting work")

    def time(self) -> list[tuple[float, float]]:
        """Launches run one at a time here, with an event after each. They are still in a graph,
        or the gaps that Python leaves between them would be counted."""
        graph = _Graph(self._context, [[x] for wave in self._waves for x in wave], timed=True)
        call("cuGraphLaunch", graph.handle, self._context.stream, doing="starting work")
        call("cuStreamSynchronize", self._context.stream, doing="running")
        times = [
            call("cuEventElapsedTime", graph.events[0], event, doing="timing") / 1000
            for event in graph.events[1:]
        ]
        return [(start, stop - start) for start, stop in zip([0.0, *times], times, strict=False)]


class _Bound:
    """A launch as the driver wants it. Each argument is in the low bytes of a 64-bit word."""

    def __init__(self, function: Handle, launch: Launch, words: list[int]) -> None:
        self._words = np.array(words, np.uint64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
        self.parameters = node = driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = function, self._pointers.ctypes.data
        node.gridDimX, node.blockDimX = max(launch.groups.limit, 1), launch.threads
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1


class _Graph:
    """Each launch follows all those of the wave before. If `timed`, events flank every wave."""

    def __init__(self, context: Context, waves: Sequence[Sequence[_Bound]], timed: bool) -> None:
        self.events: list[Handle] = []

        def add(kind: str, after: list[Handle], what: Handle) -> Handle:
            return call(f"cuGraphAdd{kind}Node", graph, after, len(after), what, doing=_DOING)

        def stamped(after: list[Handle]) -> list[Handle]:
            if not timed:
                return after
            event = call("cuEventCreate", 0, doing=_DOING)
            self.events.append(context.adopt(self, event, "cuEventDestroy"))
            return [add("EventRecord", after, event)]

        graph = call("cuGraphCreate", 0, doing=_DOING)
        try:
            last = stamped([])
            for wave in waves:
                last = stamped([add("Kernel", last, launch.parameters) for launch in wave])
            made = call("cuGraphInstantiate", graph, 0, doing=_DOING)
            self.handle = context.adopt(self, made, "cuGraphExecDestroy")
        finally:
            attempt("cuGraphDestroy", graph)
