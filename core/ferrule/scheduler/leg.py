"""A stage that its device has compiled."""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.ir import Tensor
from ferrule.ir.dtypes import array_type
from ferrule.plugin import Program
from ferrule.scheduler.outline import Stage, weight_forms
from ferrule.scheduler.residence import Residence


class Leg:
    """Its executable, with all looked up that a run needs."""

    def __init__(
        self, residence: Residence, stage: Stage, uploaded: Mapping[Tensor, object]
    ) -> None:
        graph, slots = stage.graph, stage.memory.slots
        weights = {tensor: uploaded[tensor] for tensor in weight_forms([graph])}
        with residence.blame.during("compiling a plan"):
            self.executable = residence.device.compile(Program(graph, slots, weights))
        self.states = tuple(graph.states)
        self.dims = [dim.name for dim in graph.dims]
        self.writes = [(name, slots[graph.inputs[name]].offset) for name in stage.writes]
        self.reads = [
            (name, slots[x].offset, x.type, array_type(x.dtype))
            for name in stage.reads
            for x in [graph.outputs[name]]
        ]
