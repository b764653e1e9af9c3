"""LoRA: adds low-rank terms to the products with a model's matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ferrule import ir
from ferrule.ir import Dim, Graph, Node, Tensor, Weight
from ferrule.ir.graph import Renamed

Scale = Tensor | float | Callable[[int | Dim], Tensor]
"""A function is given the length of a batch, and gives a row for each: [length, 1 or rank]."""


class LowRank(NamedTuple):
    """It adds scale * b a to a matrix."""

    a: Tensor
    """[rank, columns]."""
    b: Tensor
    """[rows, rank]."""
    scale: Scale


Terms = Callable[[Weight], Iterable[LowRank]]


def adapt(
    graph: Graph, terms: Terms, *, stacks: Terms = lambda _: (), lookups: Terms = lambda _: ()
) -> Graph:
    """`terms` gives those of a whole matrix, just ahead of each product with it or a part of it.

    `stacks` does so for experts, with a stack of a and one of b. `lookups` does for a table whose
    rows are looked up, with a as [rows, rank] and b as [columns, rank]. As in llama.cpp, a matrix's
    `.scale` tensor does not multiply its terms.
    """
    narrowed: dict[tuple[Tensor, Tensor, Scale], Tensor] = {}
    """The parts of a fused matrix share their product with a."""

    def product(node: Node, renamed: Renamed, y: Tensor, weight: Weight) -> Tensor:
        x, (whole, (first, *_)) = renamed(node.inputs[0]), weight.within()
        for a, b, scale in terms(whole):
            if (x, a, scale) not in narrowed:
                narrowed[x, a, scale] = _scaled(ir.matmul(x, a), scale)
            if weight is not whole:
                b = _rows(b, first, first + weight.shape[0])
            y += ir.matmul(narrowed[x, a, scale], b)
        return y

    def experts(node: Node, renamed: Renamed, y: Tensor, weight: Weight) -> Tensor:
        x, ids = map(renamed, node.inputs[:2])
        for a, b, scale in stacks(weight):
            if node.op is ir.expert_matmul:
                y += _by_slot(_scaled(ir.expert_matmul(x, ids, a), scale), ids, b)
            else:
                weights = renamed(_unscaled(node.inputs[2], weight) or node.inputs[2])
                y += ir.expert_sum(_scaled(_by_slot(x, ids, a), scale), ids, weights, b)
        return y

    def lookup(node: Node, renamed: Renamed, y: Tensor, weight: Weight) -> Tensor:
        for a, b, scale in lookups(weight):
            y += ir.matmul(_scaled(ir.gather(a, renamed(node.inputs[1])), scale), b)
        return y

    adders = {ir.matmul: product, ir.expert_matmul: experts, ir.expert_sum: experts}
    ends = {}
    """By the node whose result gets the terms: how they are added, and to which product."""
    for node in graph.nodes:
        if node.op in adders and isinstance(weight := node.inputs[-1].origin, Weight):
            (reader, *_), end = graph.readers[node.outputs[0]], node
            if reader and _unscaled(reader.outputs[0], weight) is node.outputs[0]:
                end = reader
            ends[end] = adders[node.op], node, weight
        elif node.op is ir.gather and isinstance(weight := node.inputs[0].origin, Weight):
            ends[node] = lookup, node, weight
        elif dot := _with_one_row(node):
            ends[node] = product, *dot

    def rule(node: Node, renamed: Renamed) -> dict[Tensor, Tensor] | None:
        if node not in ends:
            return None
        add, source, weight = ends[node]
        (y,) = node.over([*map(renamed, node.inputs)]).outputs
        return {node.outputs[0]: add(source, renamed, y, weight)}

    return graph.rewrite(rule)


def _with_one_row(node: Node) -> tuple[Node, Weight] | None:
    """A matrix of one row is stored as a vector, and its product is the sum of x times that."""
    terms = node.inputs[0].origin if node.op is ir.reduce_sum else None
    if not isinstance(terms, Node) or terms.op is not ir.mul or node.outputs[0].shape[1:] != (1,):
        return None
    row = terms.inputs[1].origin
    return (terms, row) if isinstance(row, Weight) and len(row.shape) == 1 else None


def _unscaled(y: Tensor, weight: Weight) -> Tensor | None:
    """What `y` was, if it is that times the `.scale` of `weight`, or of its chosen experts."""
    if not isinstance(node := y.origin, Node) or node.op is not ir.mul:
        return None
    factor = node.inputs[1].origin
    while isinstance(factor, Node) and factor.op in (ir.reshape, ir.gather):
        factor = factor.inputs[0].origin
    name = weight.name.removesuffix("weight") + "scale"
    return node.inputs[0] if isinstance(factor, Weight) and factor.name == name else None


def _scaled(low: Tensor, scale: Scale) -> Tensor:
    if not callable(scale):
        return low * scale
    rows, between = scale(low.shape[0]), [1] * (len(low.shape) - 2)
    return low * (rows.reshape(low.shape[0], *between, rows.width) if between else rows)


def _rows(b: Tensor, start: int, stop: int) -> Tensor:
    if isinstance(b.origin, Weight):
        return ir.constant(b.origin.part(0, start, stop))
    return ir.narrow(b, start=start, stop=stop, axis=0)


def _by_slot(x: Tensor, ids: Tensor, stack: Tensor) -> Tensor:
    """Each of x[tokens, slots, columns] times its own expert's matrix."""
    products = [
        ir.expert_matmul(
            ir.narrow(x, start=slot, stop=slot + 1, axis=1).reshape(x.shape[0], x.width),
            ir.narrow(ids, start=slot, stop=slot + 1),
            stack,
        )
        for slot in range(ids.width)
    ]
    return ir.concat(*products, axis=1) if products[1:] else products[0]
