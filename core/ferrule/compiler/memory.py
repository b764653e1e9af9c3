"""Gives each tensor its bytes. This is the one place that decides what shares storage."""

from __future__ import annotations

import bisect
from collections import Counter
from dataclasses import dataclass

from ferrule.ir import Body, Graph, Node, Tensor, reshape
from ferrule.plugin import Slot

ALIGNMENT = 256
"""Enough for any vector load, and for the buffer offsets of every GPU API."""


@dataclass(frozen=True)
class MemoryPlan:
    slots: dict[Tensor, Slot]
    arena_bytes: int


def plan_memory(graph: Graph) -> MemoryPlan:
    """Inputs live from the start and outputs to the end. A node's outputs never overlap its
    inputs, except that a reshape and an update share their first input's slot."""
    planner = _Planner()
    for index, tensor in enumerate(graph.states.values()):
        planner.slots[tensor] = Slot(1 + index, 0)
    for tensor in graph.inputs.values():
        planner.allocate(tensor, len(graph.readers[tensor]))
    planner.walk(graph)
    return MemoryPlan(planner.slots, planner.size)


class _Planner:
    """First fit, with a count of the reads that each block has still to see."""

    def __init__(self) -> None:
        self.slots: dict[Tensor, Slot] = {}
        self.size = 0
        self._blocks: list[tuple[int, int]] = []
        self._reads: Counter[int] = Counter()

    def walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            shared = node.op.updates or (node.op is reshape and node.inputs[0] in self.slots)
            for output in node.outputs:
                # One more read keeps it until this node is done, even if nothing needs it.
                reads = len(graph.readers[output]) + 1
                if shared:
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
        self.walk(body.graph)
        for tensor in (index, *body.results):
            self.release(tensor)

    def allocate(self, tensor: Tensor, reads: int) -> None:
        size = -(-tensor.type.nbytes // ALIGNMENT) * ALIGNMENT
        offset = 0
        for start, stop in self._blocks:
            if start - offset >= size:
                break
            offset = stop
        bisect.insort(self._blocks, (offset, offset + size))
        self.slots[tensor] = Slot(0, offset)
        self.size = max(self.size, offset + size)
        self._reads[offset] = reads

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
            del self._blocks[bisect.bisect_left(self._blocks, (slot.offset, 0))]
