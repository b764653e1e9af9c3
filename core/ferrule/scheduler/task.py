"""A session's compiled graph, which runs stage by stage and pauses for late inputs."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ferrule.ir import Array, Tensor
from ferrule.plugin import Buffer, Mail, Peered, Work
from ferrule.scheduler.leg import Leg
from ferrule.scheduler.outline import Stage
from ferrule.scheduler.residence import Residence


@dataclass
class Upload:
    """What a device gave, in a form that can be held weakly."""

    resident: object


class Bindings:
    """The buffers of a run: the same object until one of them is replaced."""

    def __init__(self, residence: Residence) -> None:
        self._residence = residence
        self._known: dict[tuple[int, ...], tuple[Buffer, ...]] = {}
        self.clear = self._known.clear

    def of(self, states: Sequence[Buffer]) -> Sequence[Buffer]:
        key = tuple(map(id, states))
        if (found := self._known.get(key)) is None:
            own = [cast("StateBuffer", state).buffer for state in states]
            found = self._known[key] = (*self._residence.bind(()), *own)
        return found


class StateBuffer:
    """A buffer that no binding outlives."""

    def __init__(self, buffer: Buffer, bindings: Bindings) -> None:
        self.buffer = buffer
        weakref.finalize(self, bindings.clear)

    def write(self, offset: int, data: Array) -> None:
        self.buffer.write(offset, data)

    def read(self, offset: int, data: Array) -> None:
        self.buffer.read(offset, data)


class DeviceTask:
    def __init__(
        self,
        residence: Residence,
        bindings: Bindings,
        stages: Sequence[Stage],
        uploads: Mapping[Tensor, Upload],
        work: Work,
    ) -> None:
        self.work = work
        self._residence = residence
        self._bindings = bindings
        self._uploads = uploads  # The session shares them for as long as a task holds them.
        uploaded = {tensor: upload.resident for tensor, upload in uploads.items()}
        self._legs = [Leg(residence, stage, uploaded) for stage in stages]

    def run(self, states: Mapping[str, Buffer], extents: Mapping[str, int], mail: Mail) -> None:
        residence, direct = self._residence, mail.direct
        device = cast("Peered", residence.device)
        for leg in self._legs:
            # All that can be is done ahead of the pause, since others may be waiting after it.
            buffers = self._bindings.of([states[name] for name in leg.states])
            arena, lengths = buffers[0], [extents[name] for name in leg.dims]
            results: dict[str, object] = {}
            reads, loans = [], []
            for name, offset, type, dtype in leg.reads:
                shape = type.resolve(extents)
                if name in direct:
                    loans.append((name, offset, type.dtype.nbytes(shape)))
                else:
                    results[name] = array = np.empty(shape, dtype)
                    reads.append((offset, array.ravel().view(np.uint8)))
            values = [(offset, mail.receive(name)) for name, offset in leg.writes]
            try:
                for offset, value in values:
                    if isinstance(value, np.ndarray):
                        arena.write(offset, value.ravel().view(np.uint8))
                    else:
                        device.fetch(arena, offset, value)
                leg.executable.run(buffers, lengths)
                for name, offset, nbytes in loans:
                    results[name] = device.lend(arena, offset, nbytes)
                for offset, data in reads:
                    arena.read(offset, data)
            except Exception as error:
                residence.blame.translate(error, "running a step")
                raise
            for name, result in results.items():
                mail.send(name, result)
