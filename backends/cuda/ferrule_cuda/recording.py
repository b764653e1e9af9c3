"""A segment as one CUDA graph, which is never updated: each launch is sized for its limit, and
reads the run-time lengths from a small table on the device."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import cast

import numpy as np

from ferrule.kernelkit import Launch, Segment, View
from ferrule.plugin import Buffer
from ferrule_cuda.api import Handle, attempt, call, driver
from ferrule_cuda.context import Context
from ferrule_cuda.modules import Modules
from ferrule_cuda.source import entry_for
from ferrule_cuda.transfers import DeviceBuffer, Transfers

_DOING = "building a graph"


class CudaRecording:
    def __init__(
        self,
        context: Context,
        transfers: Transfers,
        modules: Modules,
        segment: Segment,
        buffers: Sequence[Buffer],
    ) -> None:
        self._context = context
        self._transfers = transfers
        self._names = [dim.name for dim in segment.dims]
        self._table = transfers.allocate(4 * len(segment.dims))
        self._extents: list[int] | None = None
        self._results = [(_address(view, buffers), size) for view, size in segment.results]
        self._ranges: list[tuple[int, int]] = []
        """The results, at the last extents."""
        self._waves = [[self._bound(x, buffers, modules) for x in wave] for wave in segment.waves]
        self._graph = _Graph(context, self._waves, timed=False)

    def replay(self, extents: Sequence[int]) -> None:
        self._launch(self._graph, extents)

    def time(self, extents: Sequence[int]) -> list[tuple[float, float]]:
        """Launches run one at a time here, with an event after each. They are still in a graph,
        or the gaps that Python leaves between them would be counted."""
        graph = _Graph(self._context, [[x] for wave in self._waves for x in wave], timed=True)
        self._launch(graph, extents)
        self._transfers.wait()
        with self._context:
            times = [
                call("cuEventElapsedTime", graph.events[0], event, doing="timing") / 1000
                for event in graph.events[1:]
            ]
        return [(start, stop - start) for start, stop in zip([0.0, *times], times, strict=False)]

    def _launch(self, graph: _Graph, extents: Sequence[int]) -> None:
        if self._extents != list(extents):
            self._extents, named = None, dict(zip(self._names, extents, strict=True))
            self._transfers.write(self._table, 0, np.array(extents, np.uint32).view(np.uint8))
            self._ranges = [(address, size.at(named)) for address, size in self._results]
            self._extents = list(extents)
        self._transfers.launch(graph.handle, self._ranges)

    def _bound(self, launch: Launch, buffers: Sequence[Buffer], modules: Modules) -> _Bound:
        entry, words = entry_for(launch), [self._table.address]
        for argument in (launch.arguments[place] for place in entry.passed):
            if argument is None:
                words.append(self._transfers.fault_address)
            elif isinstance(argument, View):
                words.append(_address(argument, buffers))
            else:
                packed = struct.pack("<f" if isinstance(argument, float) else "<I", argument)
                words.append(int.from_bytes(packed, "little"))
        with self._context:
            return _Bound(modules.function(entry), launch, words)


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

        with context:
            graph = call("cuGraphCreate", 0, doing=_DOING)
            try:
                last = stamped([])
                for wave in waves:
                    last = stamped([add("Kernel", last, launch.parameters) for launch in wave])
                made = call("cuGraphInstantiate", graph, 0, doing=_DOING)
                self.handle = context.adopt(self, made, "cuGraphExecDestroy")
            finally:
                attempt("cuGraphDestroy", graph)


def _address(view: View, buffers: Sequence[Buffer]) -> int:
    buffer = buffers[view.buffer] if isinstance(view.buffer, int) else view.buffer
    return cast("DeviceBuffer", buffer).memory.address + view.offset
