"""Chooses a device for each node that has a choice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from ferrule.ir import Graph, Node, Tensor, Weight

D = TypeVar("D", bound=Hashable)

_CALL_BYTES = 1 << 16
"""What a bus moves in the time that it takes to start a copy."""


def place(graph: Graph, choices: Callable[[Node], Sequence[D]]) -> dict[Node, D]:
    """Makes the fewest cuts that the nodes' order allows, and puts each where least crosses it.

    `choices` gives the devices that a node may run on, with the one that wins a tie first.
    """
    allowed = {node: choices(node) for node in graph.nodes}
    runs = _longest_runs(allowed)
    where = {node: device for device, nodes in runs for node in nodes}
    # From the end, so that a value's later readers are settled when its cost is counted.
    for (following, _), (_, nodes) in itertools.pairwise(reversed(runs)):
        _draw_back(graph, where, allowed, nodes, following)
    return where


def _longest_runs(allowed: Mapping[Node, Sequence[D]]) -> list[tuple[D, list[Node]]]:
    """Cutting as late as possible gives the fewest runs."""
    runs: list[tuple[Sequence[D], list[Node]]] = []
    for node, devices in allowed.items():
        if runs and (shared := [device for device in runs[-1][0] if device in devices]):
            runs[-1] = shared, runs[-1][1]
        else:
            runs.append((devices, []))
        runs[-1][1].append(node)
    return [(devices[0], nodes) for devices, nodes in runs]


def _draw_back(
    graph: Graph,
    where: dict[Node, D],
    allowed: Mapping[Node, Sequence[D]],
    run: Sequence[Node],
    following: D,
) -> None:
    """Tries each earlier place for the cut at the end of `run`, and keeps the cheapest."""

    def cost(node: Node) -> int:
        traffic = sum(_traffic(graph, where, x) for x in {*node.inputs, *node.outputs})
        return traffic + (where[node] != allowed[node][0])

    device = where[run[0]]
    movable = list(itertools.takewhile(lambda node: following in allowed[node], reversed(run)))
    costs = [0]
    for node in movable:
        before = cost(node)
        where[node] = following
        costs.append(costs[-1] + cost(node) - before)
    where.update(dict.fromkeys(movable[costs.index(min(costs)) :], device))


def _traffic(graph: Graph, where: Mapping[Node, D], tensor: Tensor) -> int:
    origin = tensor.origin
    if isinstance(origin, Weight) or tensor.pool:
        return 0
    devices = {where[reader] for reader in graph.readers[tensor] if reader}
    if isinstance(origin, Node):
        devices.discard(where[origin])
    return len(devices) * (_CALL_BYTES + tensor.type.nbytes)
