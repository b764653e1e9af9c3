"""LoRA: adds low-rank terms to the products with a model's matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ferrule.ir import Graph, Node, Tensor, Weight, matmul, narrow
from ferrule.ir.graph import Renamed


class LowRank(NamedTuple):
    """It adds scale * b a to a matrix."""

    a: Tensor
    """[rank, columns]."""
    b: Tensor
    """[rows, rank]."""
    scale: Tensor | float


def adapt(graph: Graph, terms: Callable[[Weight], Iterable[LowRank]]) -> Graph:
    """`terms` gives those of a whole matrix, just ahead of each product with it or a part of it."""

    def rule(node: Node, renamed: Renamed) -> dict[Tensor, Tensor] | None:
        if node.op is not matmul or not isinstance(weight := node.inputs[1].origin, Weight):
            return None
        x, (whole, (first, *_)) = renamed(node.inputs[0]), weight.within()
        y = matmul(x, node.inputs[1])
        for a, b, scale in terms(whole):
            if weight is not whole:
                b = narrow(b, start=first, stop=first + weight.shape[0], axis=0)
            y += matmul(matmul(x, a) * scale, b)
        return {node.outputs[0]: y}

    return graph.rewrite(rule)
