"""Replaces runs of ops with one composite, where the device accepts it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule.ir import (
    Graph,
    Node,
    Tensor,
    Weight,
    add,
    cache_write,
    expert_matmul,
    glu,
    matmul,
    rms_norm,
    rope,
)
from ferrule.ir.graph import Renamed
from ferrule.ir.op import Op, several
from ferrule.ir.ops import fused

Replacements = dict[Tensor, Tensor]


def _private(graph: Graph, tensor: Tensor, op: Op[...]) -> Node | None:
    """The node that makes `tensor`, if it is an `op` and the tensor has just one reader."""
    origin = tensor.origin
    if isinstance(origin, Node) and origin.op is op and len(graph.readers[tensor]) == 1:
        return origin
    return None


def _is_projection(node: Node | None) -> bool:
    """Only a constant matrix is sure to be the same wherever the fused node is put."""
    if node is None or node.op is not matmul:
        return False
    w = node.inputs[1]
    return isinstance(w.origin, Weight) and len(w.shape) == 2


def _norm_matmul(graph: Graph, node: Node, renamed: Renamed) -> Replacements | None:
    if node.op is not rms_norm or not all(map(_is_projection, graph.readers[node.outputs[0]])):
        return None
    products = [reader for reader in graph.readers[node.outputs[0]] if reader]
    inputs = [*map(renamed, node.inputs), *(product.inputs[1] for product in products)]
    outputs = fused.norm_matmul.apply(inputs, node.attrs)
    return dict(zip((product.outputs[0] for product in products), outputs, strict=True))


def _norm_glu(graph: Graph, node: Node, renamed: Renamed) -> Replacements | None:
    if node.op is not glu:
        return None
    gate, up = (_private(graph, tensor, fused.norm_matmul) for tensor in node.inputs)
    if gate is None or gate is not up or len(gate.outputs) != 2 or _reads_state(gate):
        return None
    weights = [gate.inputs[2 + gate.outputs.index(tensor)] for tensor in node.inputs]
    inputs = [*map(renamed, gate.inputs[:2]), *weights]
    return {node.outputs[0]: fused.norm_glu.apply(inputs, {**gate.attrs, **node.attrs})[0]}


def _expert_glu(graph: Graph, node: Node, renamed: Renamed) -> Replacements | None:
    if node.op is not glu:
        return None
    gate, up = (_private(graph, tensor, expert_matmul) for tensor in node.inputs)
    if gate is None or up is None or gate.inputs[:2] != up.inputs[:2]:
        return None
    if _reads_state(gate) or _reads_state(up):
        return None
    inputs = [renamed(tensor) for tensor in (*gate.inputs, up.inputs[2])]
    return {node.outputs[0]: fused.expert_glu.apply(inputs, node.attrs)[0]}


def _matmul_add(graph: Graph, node: Node, renamed: Renamed) -> Replacements | None:
    if node.op is not add or node.inputs[0].type != node.inputs[1].type:
        return None
    for residual, term in (node.inputs, node.inputs[::-1]):
        product = _private(graph, term, matmul)
        if product and _is_projection(product) and not _reads_state(product):
            x, w = product.inputs
            return {node.outputs[0]: fused.matmul_add(renamed(x), renamed(residual), w)}
    return None


def _rope_write(graph: Graph, node: Node, renamed: Renamed) -> Replacements | None:
    turn = _private(graph, node.inputs[1], rope) if node.op is cache_write else None
    if turn is None or _reads_state(turn):
        return None
    (pool, _, slots), (x, cos, sin) = node.inputs, turn.inputs
    inputs = [renamed(tensor) for tensor in (pool, x, slots, cos, sin)]
    return {node.outputs[0]: fused.rope_write.apply(inputs, turn.attrs)[0]}


def _reads_state(node: Node) -> bool:
    """Such a node cannot be put off, since the state may be updated in between."""
    return any(tensor.pool for tensor in node.inputs)


FUSIONS = {
    "norm_matmul": _norm_matmul,
    "norm_glu": _norm_glu,
    "expert_glu": _expert_glu,
    "matmul_add": _matmul_add,
    "rope_write": _rope_write,
}


def fuse(graph: Graph, accepts: Callable[[Node], bool]) -> Graph:
    """Applies each of `FUSIONS` in order."""
    for match in FUSIONS.values():
        graph = _apply(graph, match, accepts)
    return graph


def parts(node: Node) -> Sequence[Node]:
    """What a fusion's node stands for."""
    assert node.op.decompose
    found: list[Node] = []
    pending = list(several(node.op.decompose(*node.inputs, **node.attrs)))
    while pending:
        if (tensor := pending.pop()) not in node.inputs and isinstance(tensor.origin, Node):
            found.append(tensor.origin)
            pending += tensor.origin.inputs
    return found


def _apply(
    graph: Graph,
    match: Callable[[Graph, Node, Renamed], Replacements | None],
    accepts: Callable[[Node], bool],
) -> Graph:
    def rule(node: Node, renamed: Renamed) -> Replacements | None:
        replacements = match(graph, node, renamed)
        if replacements is None:
            return None
        origin = next(iter(replacements.values())).origin
        return replacements if isinstance(origin, Node) and accepts(origin) else None

    return graph.rewrite(rule)
