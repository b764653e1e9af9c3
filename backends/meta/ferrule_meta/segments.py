"""Takes apart what is stored or computed together, so that each segment can be cut by itself."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import ir
from ferrule.ir import Graph, Node, Tensor, Weight


def separated(graph: Graph) -> Graph:
    """The same results, with no fusion and no product of fused weights. Members fuse anew."""
    while any(map(_is_fusion, graph.nodes)):
        graph = graph.rewrite(_unfused)
    if not any(node.op is ir.narrow for node in graph.nodes):
        return graph
    return graph.rewrite(_Segments(graph).rule)


def _is_fusion(node: Node) -> bool:
    return node.op.evaluate is None


def _unfused(node: Node, renamed: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor] | None:
    if not _is_fusion(node):
        return None
    assert node.op.decompose
    results = node.op.decompose(*map(renamed, node.inputs), **node.attrs)
    return dict(
        zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=True)
    )


class _Segments:
    """Turns slices of one product, such as Q, K and V or a gate and its up, into products with
    slices of the weight, and of any bias."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def rule(self, node: Node, renamed: Callable[[Tensor], Tensor]) -> dict[Tensor, Tensor] | None:
        if not _slices_rows(node):
            return None
        (x,) = node.inputs
        if not all(reader and _slices_rows(reader) for reader in self._graph.readers[x]):
            return None
        segment = self._segment(x, node.attrs["start"], node.attrs["stop"], renamed)
        return {node.outputs[0]: segment} if segment else None

    def _segment(
        self, x: Tensor, start: int, stop: int, renamed: Callable[[Tensor], Tensor]
    ) -> Tensor | None:
        node = x.origin
        if not isinstance(node, Node) or node.op not in (ir.matmul, ir.expert_matmul, ir.add):
            return None
        first, *ids, second = node.inputs
        if node.op is ir.add and isinstance(first.origin, Weight):
            first, second = second, first
        weight = second.origin
        if not isinstance(weight, Weight) or first.pool:
            return None
        if node.op is not ir.add:
            rows = weight.part(len(weight.shape) - 2, start, stop)
            return node.op.apply([*map(renamed, (first, *ids)), ir.constant(rows)], {})[0]
        if weight.shape != first.shape[-1:] or len(self._graph.readers[first]) > 1:
            return None
        product = self._segment(first, start, stop, renamed)
        return product and product + ir.constant(weight.part(0, start, stop))


def _slices_rows(node: Node) -> bool:
    return node.op is ir.narrow and node.attrs["axis"] in (-1, len(node.inputs[0].shape) - 1)
