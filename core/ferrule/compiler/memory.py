"""Gives each tensor its bytes. This is the one place that decides what shares storage."""

from __future__ import annotations

import bisect
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from ferrule.ir import Body, Graph, Node, Tensor, reshape
from ferrule.plugin import ALIGNMENT, Slot


class Lifetime(NamedTuple):
    """A block of the arena, held from node `first` to node `last` of all the parts' nodes."""

    tensor: Tensor
    offset: int
    nbytes: int
    first: int
    last: int


class MemoryPlan(NamedTuple):
    slots: dict[Tensor, Slot]
    arena_bytes: int
    lifetimes: Sequence[Lifetime]
    """Those that end in this graph."""


def plan_memory(graph: Graph) -> MemoryPlan:
    """Inputs live from the start and outputs to the end. A node's outputs never overlap its
    inputs, except that a reshape and an updated state share their first input's slot."""
    return _Planner().plan(graph, start=0, kept=())


def plan_parts(parts: Sequence[tuple[Hashable, Graph]]) -> list[MemoryPlan]:
    """Plans a partition. The parts on a device share its arena, where a value keeps its slot
    until the last of them that reads it."""
    last_read = {
        (device, name): at for at, (device, part) in enumerate(parts) for name in part.inputs
    }
    planners: dict[Hashable, _Planner] = defaultdict(_Planner)
    plans, start = [], 0
    for at, (device, part) in enumerate(parts):
        names = (*part.inputs, *part.outputs)
        kept = {name for name in names if last_read.get((device, name), at) > at}
        plans.append(planners[device].plan(part, start, kept))
        start += len(part.nodes)
    return plans


class _Planner:
    """First fit, with a count of the reads that each block has still to see."""

    def __init__(self) -> None:
        self.slots: dict[Tensor, Slot] = {}
        self.size = 0
        self._gaps: list[tuple[int, float]] = [(0, math.inf)]
        """The free spans, in order. They stay few even with thousands of blocks held."""
        self._reads: Counter[int] = Counter()
        self._kept: dict[str, Slot] = {}
        self._now = 0
        self._born: dict[int, tuple[Tensor, int, int]] = {}
        self._lifetimes: list[Lifetime] = []

    def plan(self, graph: Graph, start: int, kept: Collection[str]) -> MemoryPlan:
        """Plans the next graph. The `kept` inputs and outputs stay for a later one."""
        self.slots = {x: Slot(1 + index, 0) for index, x in enumerate(graph.states.values())}
        self._now, self._lifetimes = start, []
        for name, tensor in graph.inputs.items():
            reads = len(graph.readers[tensor])
            if name in self._kept:  # Keeping it counted as one read.
                self.slots[tensor] = self._kept.pop(name)
                self._reads[self.slots[tensor].offset] += reads - 1
            else:
                self.allocate(tensor, reads)
            if name in kept:
                self._keep(name, tensor)
        for now, node in enumerate(graph.nodes, start):
            self._now = now
            self._visit(graph, node)
        for name, tensor in graph.outputs.items():
            if name in kept:
                self._keep(name, tensor)
            self.release(tensor)
        return MemoryPlan(self.slots, self.size, self._lifetimes)

    def _keep(self, name: str, tensor: Tensor) -> None:
        self._kept[name] = self.slots[tensor]
        self._reads[self.slots[tensor].offset] += 1

    def _visit(self, graph: Graph, node: Node) -> None:
        reshapes = node.op is reshape and node.inputs[0] in self.slots
        for output in node.outputs:
            # One more read keeps it until this node is done, even if nothing needs it.
            reads = len(graph.readers[output]) + 1
            if reshapes or output.pool:
                self.share(output, node.inputs[0], reads)
            else:
                self.allocate(output, reads)
        if "body" in node.attrs:
            self._walk_body(node, node.attrs["body"])
        for tensor in (*node.inputs, *node.outputs):
            self.release(tensor)

    def _walk_body(self, node: Node, body: Body) -> None:
        """A carried value lives in the loop's output; any other parameter is its operand."""
        index, *parameters = body.parameters
        self.allocate(index, len(body.graph.readers[index]) + 1)
        outer = (*node.outputs, *node.inputs[1 + len(node.outputs) :])
        for parameter, tensor in zip(parameters, outer, strict=True):
            if tensor in self.slots:
                self.share(parameter, tensor, len(body.graph.readers[parameter]))
        for inner in body.graph.nodes:
            self._visit(body.graph, inner)
        for tensor in (index, *body.results):
            self.release(tensor)

    def allocate(self, tensor: Tensor, reads: int) -> None:
        size = -(-tensor.type.nbytes // ALIGNMENT) * ALIGNMENT
        at = next(at for at, (start, stop) in enumerate(self._gaps) if stop - start >= size)
        offset, stop = self._gaps[at]
        self._gaps[at : at + 1] = [(offset + size, stop)] if offset + size < stop else []
        self.slots[tensor] = Slot(0, offset)
        self.size = max(self.size, offset + size)
        self._reads[offset] = reads
        self._born[offset] = tensor, size, self._now

    def share(self, tensor: Tensor, owner: Tensor, reads: int) -> None:
        slot = self.slots[tensor] = self.slots[owner]
        if slot.buffer == 0:
            self._reads[slot.offset] += reads

    def release(self, tensor: Tensor) -> None:
        slot = self.slots.get(tensor)
        if slot is None or slot.buffer != 0:
            return
        self._reads[slot.offset] -= 1
        if self._reads[slot.offset] == 0:
            owner, size, first = self._born.pop(slot.offset)
            self._lifetimes.append(Lifetime(owner, slot.offset, size, first, self._now))
            self._free(slot.offset, slot.offset + size)

    def _free(self, start: int, stop: float) -> None:
        """Joins the span to the gaps that it touches. One always lies after it."""
        gaps = self._gaps
        at = bisect.bisect(gaps, (start, stop))
        if gaps[at][0] == stop:
            stop = gaps.pop(at)[1]
        if at and gaps[at - 1][1] == start:
            gaps[at - 1] = gaps[at - 1][0], stop
        else:
            gaps.insert(at, (start, stop))
