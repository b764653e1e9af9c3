"""The memory that stages would take on their device, with nothing allocated."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import cast

from ferrule.ir import Graph
from ferrule.plugin import Group, GroupInfo, Measured, Need, Program
from ferrule.scheduler.outline import Stage, weight_forms
from ferrule.scheduler.residence import Residence, state_bytes


def needs_of(
    residence: Residence, plans: Sequence[Sequence[Stage]], extents: Mapping[str, int]
) -> Sequence[Need]:
    """`plans` has each plan's stages on this device. A group gives a need for each member."""
    if not isinstance(residence.info, GroupInfo):
        return [need_of(residence, plans, extents)]
    graphs = [stage.graph for plan in plans for stage in plan] or [Graph({})]
    with residence.blame.during("measuring its memory"):
        return cast("Group", residence.device).needs(graphs, extents)


def need_of(
    residence: Residence, plans: Sequence[Sequence[Stage]], extents: Mapping[str, int]
) -> Need:
    info, device = residence.info, residence.device
    stages = [stage for plan in plans for stage in plan]
    forms = (weight_forms(stage.graph for stage in plan).values() for plan in plans)
    uploads = list(dict.fromkeys(itertools.chain.from_iterable(forms)))
    types = {name: x.type for stage in stages for name, x in stage.graph.states.items()}
    pools = [state_bytes(type, extents) for type in types.values()]
    arena = max((stage.memory.arena_bytes for stage in stages), default=0)
    weights, scratch = sum(weight.nbytes for weight, _ in uploads), 0
    with residence.blame.during("measuring its memory"):
        if isinstance(device, Measured):
            programs = [Program(stage.graph, stage.memory.slots, {}) for stage in stages]
            weights, scratch = device.measure(uploads, programs)
    moving = max(arena, scratch, *pools)
    free = residence.free_memory()
    return Need(info.id, info.host, free, weights, sum(pools), arena + scratch, moving)


def merged(needs: Iterable[Need]) -> list[Need]:
    """One for each device, since one that is open several times has its memory only once."""
    found: dict[str, Need] = {}
    for need in needs:
        if other := found.get(need.device):
            need = replace(
                need,
                free=min(need.free, other.free),
                weights=need.weights + other.weights,
                states=need.states + other.states,
                working=need.working + other.working,
                moving=need.moving + other.moving,
            )
        found[need.device] = need
    return list(found.values())
