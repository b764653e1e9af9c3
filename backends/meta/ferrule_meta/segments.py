"""Takes apart what is stored or computed together, so that each segment can be cut by itself."""

from __future__ import annotations

from collections.abc import Callable

from ferrule import ir
from ferrule.ir import Graph, Node, Tensor, Weight

_AFTERWARDS = ir.mul, ir.add
"""What applies a product's scale and its bias."""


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
    slices of the weight, and of any scale and bias."""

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
        if not isinstance(node, Node):
            return None
        if node.op in (ir.matmul, ir.expert_matmul):
            *operands, w = node.inputs
            if not isinstance(w.origin, Weight) or any(tensor.pool for tensor in operands):
                return None
            rows = w.origin.part(len(w.shape) - 2, start, stop)
            return node.op.apply([*map(renamed, operands), ir.constant(rows)], {})[0]
        for product, other in (node.inputs, node.inputs[::-1]) if node.op in _AFTERWARDS else ():
            private = product.type == x.type and len(self._graph.readers[product]) == 1
            if (
                private
                and not other.pool
                and (part := self._segment(product, start, stop, renamed))
            ):
                return node.op.apply([part, _columns(renamed(other), start, stop)], {})[0]
        return None


def _columns(x: Tensor, start: int, stop: int) -> Tensor:
    if not x.shape or x.width == 1:
        return x
    if isinstance(x.origin, Weight):
        return ir.constant(x.origin.part(len(x.shape) - 1, start, stop))
    return ir.narrow(x, start=start, stop=stop)


def _slices_rows(node: Node) -> bool:
    return node.op is ir.narrow and node.attrs["axis"] in (-1, len(node.inputs[0].shape) - 1)
