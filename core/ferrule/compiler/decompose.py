"""Rewrites what a device declines into what it may accept."""

from __future__ import annotations

from collections.abc import Callable

from ferrule.ir import F32, I32, Graph, Node, Tensor, TensorType, Weight, constant
from ferrule.ir.graph import Renamed
from ferrule.ir.op import several


def decompose(
    graph: Graph,
    declines: Callable[[Node], str | None],
    decoded: Callable[[Weight], Weight],
    report: Callable[[Node, str], None],
) -> Graph:
    """A declined node gets `decoded` weights if that is enough, or else its decomposition.

    Declined primitives stay, for the partitioner. Each change is reported with the reason.
    """
    changed = any(map(declines, graph.nodes))

    def rule(node: Node, renamed: Renamed) -> dict[Tensor, Tensor] | None:
        nonlocal changed
        reason = declines(node)
        if reason is None:
            return None
        inputs = [renamed(tensor) for tensor in node.inputs]
        if any(map(_is_encoded, inputs)) and not declines(node.over([*map(_as_floats, inputs)])):
            report(node, f"{reason}; its weights are decoded to f32")
            outputs = node.over([plain(tensor) for tensor in inputs]).outputs
        elif node.op.decompose:
            report(node, reason)
            outputs = several(node.op.decompose(*inputs, **node.attrs))
        else:
            return None
        changed = True
        return dict(zip(node.outputs, outputs, strict=True))

    def plain(tensor: Tensor) -> Tensor:
        if isinstance(tensor.origin, Weight) and _is_encoded(tensor):
            return constant(decoded(tensor.origin))
        return tensor

    while changed:
        changed = False
        graph = graph.rewrite(rule)
    return graph


def decode_weight(weight: Weight) -> Weight:
    return Weight(weight.name, F32, weight.shape, F32.encode(weight.values()))


def _is_encoded(tensor: Tensor) -> bool:
    return isinstance(tensor.origin, Weight) and tensor.dtype not in (F32, I32)


def _as_floats(tensor: Tensor) -> Tensor:
    """Enough of a decoded weight to ask the device about, without the cost of decoding it."""
    return Tensor(TensorType(F32, tensor.shape), tensor.origin) if _is_encoded(tensor) else tensor
