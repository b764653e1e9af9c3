"""A member's graph with its routes: what it sends to whom, and what it gives the caller."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ferrule.ir import Array, Graph, Node, Tensor, add, concat
from ferrule_meta.placement import Placement, Split, Whole


def input_name(name: str) -> str:
    """A program's own names are marked, so that none can be taken for a part's."""
    return f"input {name}"


def state_name(name: str) -> str:
    return f"state {name}"


@dataclass(frozen=True)
class Shard:
    graph: Graph
    late: frozenset[str]
    """The inputs that it pauses for: one in each exchange, with which the others come."""
    sources: Mapping[str, tuple[int, int]]
    """For each input that another member sends: that member, and the message's tag."""
    targets: Mapping[str, Sequence[tuple[int, int]]]
    """For each output that is sent: each receiver, and the message's tag."""
    results: frozenset[str]
    """The outputs that the caller gets."""


@dataclass(frozen=True)
class Result:
    """How the caller puts one of a program's outputs together."""

    parts: Sequence[tuple[int, str]]
    """A member, and its name for the part."""
    axis: int | None
    """None if the parts are summed."""

    def gather(self, outputs: Sequence[Mapping[str, Array]], into: Array) -> None:
        parts = [outputs[member][name] for member, name in self.parts]
        if self.axis is None:
            into[...] = functools.reduce(np.add, parts)
        else:
            np.concatenate(parts, self.axis, out=into)


def assemble(
    members: int,
    outputs: Mapping[str, tuple[Placement, Sequence[Tensor | None]]],
    updates: Sequence[Sequence[Tensor | None]],
    senders: Mapping[Tensor, tuple[int, Tensor]],
) -> tuple[list[Shard | None], dict[str, Result]]:
    """`senders` has, for each input that stands for a part, the member that has it and the part."""
    names: list[dict[Tensor, str]] = [{} for _ in range(members)]

    def named(member: int, part: Tensor) -> str:
        return names[member].setdefault(part, f"part {len(names[member])}")

    results = {}
    for name, (placement, parts) in outputs.items():
        parts = parts[:1] if placement is Whole.MIRRORED else parts
        held = [(member, named(member, part)) for member, part in enumerate(parts) if part]
        results[name] = Result(held, placement.axis if isinstance(placement, Split) else None)
    returned = [frozenset(own.values()) for own in names]
    updated = [[part for parts in updates if (part := parts[member])] for member in range(members)]

    needed = _ancestry([x for own in (*names, *updated) for x in own], senders)
    for received in filter(needed.__contains__, senders):
        named(*senders[received])
    graphs = [
        Graph({name: part for part, name in names[member].items()}, updated[member])
        for member in range(members)
    ]
    sources: list[dict[str, tuple[int, int]]] = [{} for _ in range(members)]
    targets: list[dict[str, list[tuple[int, int]]]] = [defaultdict(list) for _ in range(members)]
    for member, graph in enumerate(graphs):
        for name, tensor in graph.inputs.items():
            if tensor in senders:
                (sender, part), tag = senders[tensor], len(sources[member])
                sources[member][name] = sender, tag
                targets[sender][names[sender][part]].append((member, tag))
    shards = [
        Shard(
            graph,
            _pauses(graph, senders),
            sources[member],
            dict(targets[member]),
            returned[member],
        )
        if graph.nodes
        else None
        for member, graph in enumerate(graphs)
    ]
    return shards, results


def _pauses(graph: Graph, senders: Mapping[Tensor, tuple[int, Tensor]]) -> frozenset[str]:
    """A part that was computed ahead of a pause is fetched there, and needs none of its own.

    The members' nodes are numbered together. Whoever waits at the lowest number waits only for
    lower ones, which the others have computed and sent, so there is no deadlock.
    """
    unread = {tensor: name for name, tensor in graph.inputs.items() if tensor in senders}
    late, paused = set(), -1
    for node in graph.nodes:
        for tensor in filter(unread.__contains__, node.inputs):
            name, made = unread.pop(tensor), senders[tensor][1].origin
            if not isinstance(made, Node) or made.serial > paused:
                late.add(name)
                # A member's fusions may put any other reader off, and its pause with it.
                paused = node.serial if node.op in (add, concat) else -1
    return frozenset(late)


def _ancestry(wanted: list[Tensor], senders: Mapping[Tensor, tuple[int, Tensor]]) -> set[Tensor]:
    """All that `wanted` is computed from, on any member."""
    found: set[Tensor] = set()
    while wanted:
        if (tensor := wanted.pop()) not in found:
            found.add(tensor)
            if tensor in senders:
                wanted.append(senders[tensor][1])
            elif isinstance(tensor.origin, Node):
                wanted += tensor.origin.inputs
    return found
