"""Cuts a graph where it changes device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar

from ferrule.ir import Graph, Node, Tensor
from ferrule.ir.tensor import Input

D = TypeVar("D", bound=Hashable)


def partition(graph: Graph, place: Callable[[Node], D]) -> list[tuple[D, Graph]]:
    """One graph for each run of nodes on one device, in order.

    A value that crosses a cut is an output of its own part, and an input of the same name in the
    parts that read it. The graph's own outputs keep their names.
    """
    runs = [(device, list(nodes)) for device, nodes in itertools.groupby(graph.nodes, place)]
    if len(runs) == 1:
        return [(runs[0][0], graph)]
    crossing: dict[Tensor, str] = {}
    parts = []
    for device, nodes in runs:
        local: dict[Tensor, Tensor] = {}
        for node in nodes:
            for tensor in node.inputs:
                if tensor not in local:
                    local[tensor] = _entering(graph, tensor, crossing)
            copy = node.over([local[tensor] for tensor in node.inputs])
            local.update(zip(node.outputs, copy.outputs, strict=True))
        inside = set(nodes)
        made = [tensor for node in nodes for tensor in node.outputs]
        outputs = {name: local[x] for name, x in graph.outputs.items() if x.origin in inside}
        for tensor in made:
            if not tensor.pool and set(graph.readers[tensor]) - inside - {None}:
                crossing[tensor] = f"cut.{len(crossing)}"
                outputs[crossing[tensor]] = local[tensor]
        parts.append((device, Graph(outputs, [local[x] for x in made if x.pool])))
    return parts


def _entering(graph: Graph, tensor: Tensor, crossing: dict[Tensor, str]) -> Tensor:
    if pool := tensor.pool:  # Earlier parts have updated it in place.
        return graph.states[pool.name]
    return Tensor(tensor.type, Input(crossing[tensor])) if tensor in crossing else tensor
