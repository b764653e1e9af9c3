"""A compiled graph, replayed with the same few calls at any depth."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ferrule.compiler.partition import value_names
from ferrule.errors import BackendError
from ferrule.ir import Array, Tensor
from ferrule.plugin import GroupInfo, Work
from ferrule.scheduler.leg import Leg
from ferrule.scheduler.outline import Outline, Stage
from ferrule.scheduler.parcel import Parcel
from ferrule.scheduler.placement import with_members
from ferrule.scheduler.residence import Residence

if TYPE_CHECKING:
    from ferrule.scheduler.trace import Trace

_WORTH_A_PARCEL = 4


class CompiledStage:
    def __init__(
        self, residence: Residence, stage: Stage, uploaded: Mapping[Tensor, object]
    ) -> None:
        self._leg = leg = Leg(residence, stage, uploaded)
        self.work: Sequence[Work] = ()
        """What each member does, if the device is a group."""
        if isinstance(stage.device, GroupInfo):
            self.work = cast("Any", leg.executable).work
        self._residence = residence
        self._stage = stage
        inputs = stage.graph.inputs
        self._parcel = Parcel({name: (at, inputs[name].type) for name, at in leg.writes})
        self._loose = [(name, at) for name, at in leg.writes if name not in self._parcel.places]

    def run(
        self, values: dict[str, Array], extents: Mapping[str, int], trace: Trace | None
    ) -> None:
        """Takes what it writes to the device from `values`, and adds what it reads back."""
        leg = self._leg
        buffers = self._residence.bind(leg.states)
        arena, lengths = buffers[0], [extents[name] for name in leg.dims]
        try:
            if trace:
                trace.begin()
            # A trace shows each input by itself.
            together = len(self._parcel.places) >= _WORTH_A_PARCEL and not trace
            if together:
                arena.write(self._parcel.offset, self._parcel.filled(values))
            for name, offset in self._loose if together else leg.writes:
                arena.write(offset, values[name].reshape(-1).view(np.uint8))
                if trace:
                    trace.copied("write", self._stage, name, values[name].nbytes)
            if trace:
                trace.run(self._stage, leg.executable, buffers, lengths)
            else:
                leg.executable.run(buffers, lengths)
            for name, offset, type, dtype in leg.reads:
                array = values[name] = np.empty(type.resolve(extents), dtype)
                arena.read(offset, array.ravel().view(np.uint8))
                if trace:
                    trace.copied("read", self._stage, name, array.nbytes)
        except Exception as error:
            self._residence.blame.translate(error, "running a step")
            raise


class Plan:
    def __init__(self, outline: Outline, stages: Sequence[CompiledStage]) -> None:
        graph, names = outline.graph, value_names(outline.graph)
        groups = {s.device.id for s in outline.stages if isinstance(s.device, GroupInfo)}
        work = [each for stage in stages for each in stage.work]
        self.placement = with_members(outline.placement, groups, work)
        self.states = frozenset(graph.states)
        self._outputs = [(name, names[x]) for name, x in graph.outputs.items()]
        """Each output's value. If that has another name, someone else has the array too."""
        self._given = frozenset(graph.inputs)
        self._sized_by = {x.type.dim.name: name for name, x in graph.inputs.items() if x.type.dim}
        last_write = {name: at for at, stage in enumerate(outline.stages) for name in stage.writes}
        crossing = last_write.keys() - names.values()
        self._stages: list[tuple[CompiledStage, list[str]]] | None = [
            (
                compiled,
                [name for name in stage.writes if name in crossing and last_write[name] == at],
            )
            for at, (compiled, stage) in enumerate(zip(stages, outline.stages, strict=True))
        ]
        """Each with the arrays that no later stage needs."""

    def run(
        self, inputs: Mapping[str, Array], pools: Mapping[str, int], trace: Trace | None = None
    ) -> dict[str, Array]:
        """`inputs` must be contiguous and have the graph's types. Unused ones are ignored."""
        if self._stages is None:
            raise BackendError(
                "This plan was dropped: its scheduler is closed, or its state moved."
            )
        extents = {dim: len(inputs[name]) for dim, name in self._sized_by.items()}
        extents.update(pools)
        values = {**inputs}
        for stage, spent in self._stages:
            stage.run(values, extents, trace)
            for name in spent:
                del values[name]
        return {
            name: values[value].copy() if value != name or value in self._given else values[value]
            for name, value in self._outputs
        }

    def close(self) -> None:
        """Drops the executables, and with them their hold on weights."""
        self._stages = None
