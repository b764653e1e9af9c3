"""One arena through one plan: which bytes each value holds, from which op to which."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ferrule.cli.explanation.diagram import sections
from ferrule.compiler.memory import Lifetime
from ferrule.ir import Node
from ferrule.ir.tensor import Input
from ferrule.plugin import DeviceInfo
from ferrule.scheduler.outline import Outline

_LABELS = 12


@dataclass(frozen=True)
class Timeline:
    device: DeviceInfo
    ops: int
    arena_bytes: int
    peak_bytes: int
    """The most that is in use at once. The arena is larger by what first fit wastes."""
    blocks: Sequence[tuple[str, str, Lifetime]]
    """Each with the op that fills it, or "written" and the value's name."""
    marks: Sequence[tuple[int, str]]
    """The ops at which some of the layers begin."""


def timelines(outline: Outline) -> list[Timeline]:
    ops = len(outline.graph.nodes)
    starts: dict[int, int] = {}
    for at, section in enumerate(sections(outline.graph).values()):
        if isinstance(section, int):
            starts.setdefault(section, at)
    every = -(-len(starts) // _LABELS)
    marks = [(at, f"layer {layer}") for layer, at in starts.items() if layer % every == 0]
    found = []
    for device, stages in outline.stages_by_device().items():
        lives = [life for stage in stages for life in stage.memory.lifetimes]
        changes: Counter[int] = Counter()
        for life in lives:
            changes[life.first] += life.nbytes
            changes[life.last + 1] -= life.nbytes
        peak = max(itertools.accumulate(changes[at] for at in range(ops)))
        blocks = [(*_maker(life), life) for life in lives]
        found.append(Timeline(device, ops, stages[-1].memory.arena_bytes, peak, blocks, marks))
    return found


def _maker(life: Lifetime) -> tuple[str, str]:
    origin = life.tensor.origin
    assert isinstance(origin, Node | Input)
    return (origin.op.name, "") if isinstance(origin, Node) else ("written", origin.name)
