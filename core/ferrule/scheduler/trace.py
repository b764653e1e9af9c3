"""Times the runs of plans: each copy, each stage, and each kernel where the backend can tell."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ferrule.ir import Node
from ferrule.plugin import Buffer, Executable, Profiled
from ferrule.scheduler.outline import Stage


@dataclass(frozen=True)
class Span:
    kind: Literal["write", "read", "stage", "kernel"]
    name: str
    device: str
    start: float
    """On the clock of `time.perf_counter`."""
    seconds: float
    nbytes: int = 0
    node: Node | None = None


@dataclass
class Trace:
    spans: list[Span] = field(default_factory=list)
    _since: float = 0.0

    def begin(self) -> None:
        self._since = time.perf_counter()

    def copied(self, kind: Literal["write", "read"], stage: Stage, name: str, nbytes: int) -> None:
        """Records a copy that has taken all the time since the last event."""
        seconds = time.perf_counter() - self._since
        self.spans.append(Span(kind, name, stage.device.id, self._since, seconds, nbytes))
        self.begin()

    def run(
        self,
        stage: Stage,
        executable: Executable,
        buffers: Sequence[Buffer],
        extents: Sequence[int],
    ) -> None:
        device, start = stage.device.id, time.perf_counter()
        if isinstance(executable, Profiled):
            kernels = executable.profile(buffers, extents)
        else:
            kernels = ()
            executable.run(buffers, extents)
            # A read waits for the run, whose time would otherwise go to the next copy.
            buffers[0].read(0, np.empty(min(4, stage.memory.arena_bytes), np.uint8))
        seconds = time.perf_counter() - start
        self.spans.append(Span("stage", f"{len(stage.graph.nodes)} ops", device, start, seconds))
        self.spans += (
            Span("kernel", each.name, device, start + each.start, each.seconds, node=each.node)
            for each in kernels
        )
        self.begin()
