"""Computes only the rows that are wanted.

A step keeps few of its rows for logits. Moving that choice ahead of every op that works row by row
spares the last layer's attention and feed-forward for all the other tokens of a prompt.
"""

from __future__ import annotations

from ferrule.ir import F32, Graph, Node, Tensor, gather, reshape
from ferrule.ir.graph import Renamed


def prune_rows(graph: Graph) -> Graph:
    picks = [node for node in graph.nodes if _picks_rows(node)]
    if len(picks) != 1:
        return graph
    (pick,) = picks
    source, rows = pick.inputs

    def per_row(node: Node) -> list[int]:
        """The inputs that have the picked axis, if `node` treats all of them row by row."""
        at = [i for i, tensor in enumerate(node.inputs) if tensor.type.dim == source.type.dim]
        rowwise = range(len(node.inputs))[slice(1) if node.op is reshape else node.op.rowwise]
        separate = all(len(output.shape) > 1 for output in node.outputs)
        return at if separate and set(at) <= set(rowwise) else []

    narrowed = {pick}
    for node in reversed(graph.nodes):
        if per_row(node) and all(narrowed.issuperset(graph.readers[y]) for y in node.outputs):
            narrowed.add(node)

    def rule(node: Node, renamed: Renamed) -> dict[Tensor, Tensor] | None:
        def picked(tensor: Tensor) -> Tensor:
            return renamed(tensor) if tensor.origin in narrowed else gather(renamed(tensor), rows)

        if node not in narrowed:
            return None
        if node is pick:
            return {pick.outputs[0]: picked(source)}
        at = per_row(node)
        inputs = [picked(x) if i in at else renamed(x) for i, x in enumerate(node.inputs)]
        attrs = node.attrs
        if node.op is reshape:
            attrs = {"shape": (rows.shape[0], *attrs["shape"][1:])}
        return dict(zip(node.outputs, node.op.apply(inputs, attrs), strict=True))

    return graph.rewrite(rule)


def _picks_rows(node: Node) -> bool:
    """Whether it takes rows of a computed batch by a list that the caller gives."""
    if node.op is not gather or node.attrs["axis"] != 0:
        return False
    source, rows = node.inputs
    return (
        isinstance(source.origin, Node)
        and source.dtype is F32
        and source.pool is None
        and source.type.dim is not None
        and not isinstance(rows.origin, Node)
        and len(rows.shape) == 1
        and rows.type.bounds[0] < source.type.bounds[0]
    )
