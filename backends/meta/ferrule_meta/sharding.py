"""Makes one graph for each member. Where a tensor is needed whole, members exchange their parts.

Each then joins or sums the parts in the members' order. So all get the same bits, whatever carried
the parts and whatever else is in the batch.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ferrule import ir
from ferrule.ir import Graph, Node, Tensor, Weight
from ferrule_meta.cuts import Cut, Ledger
from ferrule_meta.layout import Layout
from ferrule_meta.placement import Accumulated, Dictated, Lookup, Shared, Split, Whole, place
from ferrule_meta.segments import separated
from ferrule_meta.shard import Result, Shard, assemble, input_name, state_name

Parts = list[Tensor | None]
"""What each member has of a tensor, which may be nothing."""


@dataclass(frozen=True)
class Sharded:
    shards: Sequence[Shard | None]
    results: Mapping[str, Result]
    """By the name of the output."""
    layouts: Mapping[str, Layout]
    """By the name of the state."""


def shard(graph: Graph, ledger: Ledger, alike: bool = True) -> Sharded:
    """Members that are `alike` get the same bits from the same op."""
    return _Sharder(separated(graph), ledger, alike).finish()


class _Sharder:
    """Builds everything for every member. `assemble` then keeps what each one needs."""

    def __init__(self, graph: Graph, ledger: Ledger, alike: bool) -> None:
        self._graph = graph
        self._members = range(ledger.members)
        self._placed = place(graph, alike)
        self._bounds = functools.cache(ledger.bounds)
        self._constant = functools.cache(ir.constant)
        """A part that two nodes use, as they do a tied table's, is then uploaded once."""
        self._parts: dict[Tensor, Parts] = {}
        self._wholes: dict[Tensor, list[Tensor]] = {}
        self._slices: dict[tuple[Tensor, int, Cut], Parts] = {}
        self._senders: dict[Tensor, tuple[int, Tensor]] = {}
        """For each input that stands for another member's part: that member, and the part."""
        for name, tensor in graph.inputs.items():
            given = ir.input(input_name(name), tensor.shape, tensor.dtype)
            self._parts[tensor] = [given for _ in self._members]
        for name, tensor in graph.states.items():
            self._parts[tensor] = [
                None if shape is None else ir.state(state_name(name), shape, tensor.dtype)
                for shape in self._shapes(tensor)
            ]
        for node in sorted(graph.nodes, key=self._turn):
            self._visit(node)

    def finish(self) -> Sharded:
        graph = self._graph
        outputs = {
            name: (self._placed.tensors[tensor], self._parts[tensor])
            for name, tensor in graph.outputs.items()
            if isinstance(tensor.origin, Node)  # An input is in its slot already.
        }
        updates = [self._parts[tensor] for tensor in graph.updates if tensor.pool]
        shards, results = assemble(len(self._members), outputs, updates, self._senders)
        return Sharded(shards, results, {name: self._layout(x) for name, x in graph.states.items()})

    def _turn(self, node: Node) -> int:
        """A reshape of parts is free. Done at once, it lets them travel at an earlier pause."""
        if node.op is ir.reshape and node in self._placed.nodes:
            made = node.inputs[0].origin
            assert isinstance(made, Node)
            return self._turn(made)
        return node.serial

    def _visit(self, node: Node) -> None:
        match self._placed.nodes.get(node):
            case Shared() as shared:
                shares = self._share(node, shared)
                for at, output in enumerate(node.outputs):
                    self._parts[output] = [share[at] if share else None for share in shares]
            case Lookup(cut):
                self._parts[node.outputs[0]] = self._look_up(node, cut)
            case Accumulated(partial):
                self._parts[node.outputs[0]] = self._accumulate(node, partial)
            case Dictated():
                # The others send zeros. With nothing to wait for, the first would not pause, and
                # its choice would reach them only after its own share of the experts.
                first, *others = self._mirror(node)
                for at, output in enumerate(node.outputs):
                    self._parts[output] = [first[at], *(other[at] * 0 for other in others)]
            case None:
                copies = self._mirror(node)
                for at, output in enumerate(node.outputs):
                    self._parts[output] = [copy[at] for copy in copies]

    def _mirror(self, node: Node) -> list[tuple[Tensor, ...]]:
        inputs = zip(*map(self._whole, node.inputs), strict=True)
        return [node.over(each).outputs for each in inputs]

    def _share(self, node: Node, shared: Shared) -> list[tuple[Tensor, ...]]:
        """Each member's outputs, if it has a part."""
        columns = [
            self._whole(tensor) if axis is None else self._slice(tensor, axis, shared.cut)
            for tensor, axis in zip(node.inputs, shared.way.inputs, strict=True)
        ]
        shares = []
        for member, shape in enumerate(self._shapes(node.outputs[0])):
            inputs = [column[member] for column in columns]
            attrs = {"shape": shape} if node.op is ir.reshape else node.attrs
            shares.append(node.op.apply(inputs, attrs) if all(inputs) else ())
        return shares

    def _look_up(self, node: Node, cut: Cut) -> Parts:
        table, indices = node.inputs
        rows, parts = table.type.bounds[0], Parts()
        held = self._slice(table, 0, cut), self._whole(indices), self._spans(cut, rows)
        for own, at, (start, stop) in zip(*held, strict=True):
            if own is None or (start, stop) == (0, rows):
                parts.append(own and ir.gather(own, at))
                continue
            # The first and the last also take what is out of range, so that it is still an error.
            tests = [ir.less(ir.constant(start - 1), at)] if start else []
            tests += [ir.less(at, ir.constant(stop))] if stop < rows else []
            inside = functools.reduce(ir.mul, tests)
            found = ir.gather(own, (at - start if start else at) * inside)
            parts.append(ir.where(inside.reshape(*at.shape, 1), found, ir.constant(0.0)))
        return parts

    def _accumulate(self, node: Node, partial: Sequence[Tensor]) -> Parts:
        terms = [self._parts[tensor] for tensor in partial]
        first = next(member for member, part in enumerate(terms[0]) if part)
        for tensor in node.inputs:
            if tensor not in partial:
                once = self._whole(tensor)[first]
                terms.append([once if member == first else None for member in self._members])
        present = (list(filter(None, own)) for own in zip(*terms, strict=True))
        return [functools.reduce(ir.add, own) if own else None for own in present]

    def _whole(self, tensor: Tensor) -> list[Tensor]:
        if isinstance(tensor.origin, Weight):
            return [tensor for _ in self._members]
        if tensor not in self._wholes:
            mirrored = self._placed.tensors.get(tensor, Whole.MIRRORED) is Whole.MIRRORED
            self._wholes[tensor] = (
                list(filter(None, self._parts[tensor])) if mirrored else self._exchange(tensor)
            )
        return self._wholes[tensor]

    def _exchange(self, tensor: Tensor) -> list[Tensor]:
        placement = self._placed.tensors[tensor]
        held = {member: part for member, part in enumerate(self._parts[tensor]) if part}
        wholes = []
        for member in self._members:
            parts = [
                part if by == member else self._received(by, part) for by, part in held.items()
            ]
            if isinstance(placement, Split) and len(parts) > 1:
                wholes.append(ir.concat(*parts, axis=placement.axis))
            else:
                wholes.append(functools.reduce(ir.add, parts))
        return wholes

    def _received(self, sender: int, part: Tensor) -> Tensor:
        received = ir.input(f"received {len(self._senders)}", part.shape, part.dtype)
        self._senders[received] = sender, part
        return received

    def _slice(self, tensor: Tensor, axis: int, cut: Cut) -> Parts:
        if isinstance(self._placed.tensors.get(tensor), Split):
            return self._parts[tensor]
        key = tensor, axis, cut.root
        if key not in self._slices:
            spans = self._spans(cut, tensor.type.bounds[axis])
            self._slices[key] = [
                self._narrowed(whole, axis, start, stop) if start < stop else None
                for whole, (start, stop) in zip(self._whole(tensor), spans, strict=True)
            ]
        return self._slices[key]

    def _narrowed(self, whole: Tensor, axis: int, start: int, stop: int) -> Tensor:
        if stop - start == whole.shape[axis]:
            return whole
        if isinstance(whole.origin, Weight):
            return self._constant(whole.origin.part(axis, start, stop))
        return ir.narrow(whole, start=start, stop=stop, axis=axis)

    def _spans(self, cut: Cut, length: int) -> list[tuple[int, int]]:
        bounds = [int(bound * length) for bound in self._bounds(cut.root)]
        return [(bounds[member], bounds[member + 1]) for member in self._members]

    def _shapes(self, tensor: Tensor) -> list[tuple[int | ir.Dim, ...] | None]:
        placement, shape = self._placed.tensors.get(tensor), tensor.shape
        if not isinstance(placement, Split):
            return [shape for _ in self._members]
        axis = placement.axis
        return [
            (*shape[:axis], stop - start, *shape[axis + 1 :]) if start < stop else None
            for start, stop in self._spans(placement.cut, tensor.type.bounds[axis])
        ]

    def _layout(self, state: Tensor) -> Layout:
        if not isinstance(placement := self._placed.tensors.get(state), Split):
            return Layout.mirrored(len(self._members))
        period = state.dtype.nbytes(state.type.bounds[placement.axis :])
        return Layout(period, tuple(self._spans(placement.cut, period)))
