"""Reverse-mode differentiation: adds the nodes that compute gradients, by each op's own rule."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from ferrule.errors import GraphError
from ferrule.ir import I32, Graph, Node, Tensor, reduce_sum
from ferrule.ir.op import several
from ferrule.ir.tensor import State


def gradients(
    seeds: Mapping[Tensor, Tensor],
    wanted: Collection[Tensor],
    kept: Collection[Tensor] | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives each `wanted` tensor that the seeds depend on, with its gradient. `seeds` has the
    gradients of some results.

    Each comes as soon as it is whole. Nodes run in the order in which they are made, so what the
    caller does with it runs then too, and its memory is free for the rest.

    Unless `kept` is None, the backward pass reads none of the forward pass's values that depend on
    `wanted` but those: it computes the others anew from them.
    """
    nodes, varying = Graph({}, seeds).nodes, set(wanted)
    for node in nodes:
        if varying.intersection(node.inputs):
            varying.update(y for y in node.outputs if y.dtype is not I32 and not y.pool)
    replay = _Replay(nodes, set() if kept is None else varying.difference(kept))
    pending, wanted = {y: dy for y, dy in seeds.items() if y in varying}, set(wanted)
    for node in reversed(nodes):
        given = {y: pending.pop(y) for y in node.outputs if y in pending}
        yield from ((y, dy) for y, dy in given.items() if y in wanted)
        if not given or not varying.intersection(node.inputs):
            continue
        twin = replay.twin(node)
        douts = [given.get(y) for y in node.outputs]
        for x, dx in zip(node.inputs, _backward(twin, douts), strict=True):
            if x not in varying:
                continue
            if dx is None:
                raise GraphError(f"{node} has no gradient for its input {x}.")
            dx = _summed_to(x, dx)
            pending[x] = pending[x] + dx if x in pending else dx
    yield from pending.items()


def _backward(node: Node, douts: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    op, outputs = node.op, node.outputs
    if not op.backward or any(douts[:-1]):
        return (None,) * len(node.inputs)
    y = outputs if len(outputs) > 1 else outputs[0]
    return several(op.backward(douts[-1], y, *node.inputs, **node.attrs))


def _summed_to(x: Tensor, dx: Tensor) -> Tensor:
    """Undoes broadcasting."""
    padded = (1,) * (len(dx.shape) - len(x.shape)) + x.shape
    for axis, length in enumerate(padded):
        if dx.shape[axis] != length:
            dx = reduce_sum(dx, axis=axis)
    return dx if dx.shape == x.shape else dx.reshape(*x.shape)


class _Replay:
    """Makes each node again, at most once, when the backward pass first needs it."""

    def __init__(self, nodes: Collection[Node], dropped: set[Tensor]) -> None:
        self._dropped = dropped
        self._twins: dict[Node, Node] = {}
        self._pools: dict[State | None, Tensor] = {
            node.outputs[0].pool: node.outputs[0] for node in nodes if node.op.updates
        }

    def twin(self, node: Node) -> Node:
        missing, pending = set[Node](), [node] if self._dropped else []
        while pending:
            if (each := pending.pop()) not in self._twins and each not in missing:
                missing.add(each)
                origins = (x.origin for x in each.inputs if x in self._dropped)
                pending += (origin for origin in origins if isinstance(origin, Node))
        for each in sorted(missing, key=lambda each: each.serial):
            self._twins[each] = self._again(each)
        return self._twins.get(node, node)

    def _again(self, node: Node) -> Node:
        """An update that has a gradient does not read its pool, so any version serves."""
        inputs = [*map(self._value, node.inputs)]
        if not node.op.updates:
            return node.over(inputs)
        pool = inputs[0].pool
        twin = node.over([self._pools[pool], *inputs[1:]])
        self._pools[pool] = twin.outputs[0]
        return twin

    def _value(self, x: Tensor) -> Tensor:
        if x not in self._dropped or not isinstance(x.origin, Node):
            return x
        return self._twins[x.origin].outputs[x.origin.outputs.index(x)]
