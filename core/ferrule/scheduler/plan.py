"""A compiled graph, replayed with the same few calls at any depth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ferrule.compiler.memory import plan_memory
from ferrule.ir import I32, Array, Graph
from ferrule.ir.tensor import Input
from ferrule.plugin import Program
from ferrule.scheduler.placement import Placement
from ferrule.scheduler.residence import Residence


class Stage:
    """One partition, compiled for its device."""

    def __init__(self, residence: Residence, graph: Graph, extents: Mapping[str, int]) -> None:
        memory = plan_memory(graph)
        residence.reserve_arena(memory.arena_bytes)
        for name, tensor in graph.states.items():
            residence.declare_pool(name, tensor.type, extents)
        self._residence = residence
        self._executable = residence.device.compile(
            Program(graph, memory.slots, residence.upload(graph))
        )
        self._states = tuple(graph.states)
        self._dims = [dim.name for dim in graph.dims]
        self._inputs = [(name, memory.slots[x].offset) for name, x in graph.inputs.items()]
        self._outputs = [
            (name, memory.slots[x].offset, x.type) for name, x in graph.outputs.items()
        ]

    def run(self, values: Mapping[str, Array], extents: Mapping[str, int]) -> dict[str, Array]:
        buffers = self._residence.bind(self._states)
        arena = buffers[0]
        for name, offset in self._inputs:
            arena.write(offset, values[name].reshape(-1).view(np.uint8))
        self._executable.run(buffers, [extents[name] for name in self._dims])
        outputs = {}
        for name, offset, type in self._outputs:
            array = np.empty(type.resolve(extents), np.int32 if type.dtype is I32 else np.float32)
            arena.read(offset, array.reshape(-1).view(np.uint8))
            outputs[name] = array
        return outputs


class Plan:
    def __init__(self, graph: Graph, stages: Sequence[Stage], placement: Placement) -> None:
        self.placement = placement
        self._stages = stages
        self._outputs = {
            name: x.origin.name if isinstance(x.origin, Input) else None
            for name, x in graph.outputs.items()
        }
        """For each output, the input that it merely repeats, if any."""
        self._sized_by = {x.type.dim.name: name for name, x in graph.inputs.items() if x.type.dim}

    def run(self, inputs: Mapping[str, Array], pools: Mapping[str, int]) -> dict[str, Array]:
        """`inputs` must be contiguous and have the graph's types. Unused ones are ignored."""
        extents = {dim: len(inputs[name]) for dim, name in self._sized_by.items()}
        extents.update(pools)
        made: dict[str, Array] = {}
        for stage in self._stages:
            # An output may have an input's name, and must not hide it from later stages.
            made.update(stage.run({**made, **inputs}, extents))
        return {
            name: made[name] if source is None else inputs[source].copy()
            for name, source in self._outputs.items()
        }

    def close(self) -> None:
        """Drops the executables, and with them their hold on weights."""
        self._stages = ()
