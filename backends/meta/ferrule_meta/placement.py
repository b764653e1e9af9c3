"""Gives each tensor a placement: split on an axis, mirrored, or a partial sum.

A product with a constant matrix starts a split, by the matrix's rows. The split then follows each
op's `ways` for as long as one fits, which in a transformer is until a product sums over it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from ferrule import ir
from ferrule.ir import Dim, Graph, Node, Tensor, Way, Weight
from ferrule_meta.cuts import Cut


class Whole(Enum):
    MIRRORED = auto()
    """Every member has all of it."""
    PARTIAL = auto()
    """It is the sum of what the members have."""


@dataclass(frozen=True)
class Split:
    axis: int
    cut: Cut


Placement = Split | Whole


@dataclass(frozen=True)
class Shared:
    """Each member does its part, in this way."""

    way: Way
    cut: Cut


@dataclass(frozen=True)
class Lookup:
    """Each member has some rows of the table, and gives zeros for the others."""

    cut: Cut


@dataclass(frozen=True)
class Accumulated:
    """An `add` that leaves these inputs as partial sums, and so needs no reduction yet."""

    partial: tuple[Tensor, ...]


@dataclass(frozen=True)
class Dictated:
    """All take the first member's result. It is a choice, which rounding may turn at a near tie."""


@dataclass
class Placed:
    tensors: dict[Tensor, Placement] = field(default_factory=dict)
    """Of every state and result. Inputs and constants are whole until a node takes a part."""
    nodes: dict[Node, Shared | Lookup | Accumulated | Dictated] = field(default_factory=dict)
    """Any other node runs whole on every member."""


def place(graph: Graph, alike: bool) -> Placed:
    """It takes a few tries, as a state is often read before the update that shows its split."""
    axes: dict[Tensor, int | None] = {}
    while True:
        placer = _Placer(graph, axes, alike)
        if not placer.lessons:
            return placer.placed
        axes |= placer.lessons


class _Placer:
    def __init__(self, graph: Graph, axes: Mapping[Tensor, int | None], alike: bool) -> None:
        """`axes` has the states that earlier tries have settled. None mirrors one."""
        self._graph = graph
        self._settled = axes
        self._alike = alike
        self._routers = set(_routers(graph))
        self.placed = Placed()
        self.lessons: dict[Tensor, int | None] = {}
        for state, axis in axes.items():
            self.placed.tensors[state] = Whole.MIRRORED if axis is None else Split(axis, Cut())
        for node in graph.nodes:
            self._visit(node)

    def _stored(self, tensor: Tensor) -> Tensor:
        """All the versions of a state have one placement."""
        return self._graph.states[pool.name] if (pool := tensor.pool) else tensor

    def _of(self, tensor: Tensor) -> Placement | None:
        return self.placed.tensors.get(self._stored(tensor))

    def _visit(self, node: Node) -> None:
        result: Placement = Whole.MIRRORED
        way = self._way(node)
        for tensor, axis in zip(node.inputs, way.inputs if way else _whole(node), strict=True):
            if tensor.pool and axis is None:
                state = self._stored(tensor)
                if self.placed.tensors.setdefault(state, Whole.MIRRORED) is not Whole.MIRRORED:
                    self.lessons[state] = None  # A state cannot be gathered.
        if way:
            cut = self._share(node, way)
            self.placed.nodes[node] = Shared(way, cut)
            result = Whole.PARTIAL if way.output is None else Split(way.output, cut)
        elif partial := self._addends(node):
            self.placed.nodes[node], result = Accumulated(partial), Whole.PARTIAL
        elif _is_lookup(node):
            cut = Cut()
            _constrain(cut, node.inputs[0], 0)
            self.placed.nodes[node], result = Lookup(cut), Whole.PARTIAL
        elif node.op is ir.route and not self._alike:
            self.placed.nodes[node], result = Dictated(), Whole.PARTIAL
        for output in node.outputs:
            self.placed.tensors[output] = (output.pool and self._of(output)) or result

    def _way(self, node: Node) -> Way | None:
        """One that takes every split input as it is, or else one that cuts a matrix's rows."""
        ways = [way for way in node.op.ways(*node.inputs, **node.attrs) if _is_fixed(node, way)]
        splits = {
            at: p.axis for at, p in enumerate(map(self._of, node.inputs)) if isinstance(p, Split)
        }
        for way in ways if splits else ():
            if all(way.inputs[at] == axis for at, axis in splits.items()) and self._frees(
                node, way
            ):
                return way
        for at in () if node in self._routers else range(len(node.inputs))[node.op.matrices]:
            if isinstance(node.inputs[at].origin, Weight):
                alone = (way for way in ways if sum(axis is not None for axis in way.inputs) == 1)
                return next((way for way in alone if way.inputs[at] is not None), None)
        return None

    def _frees(self, node: Node, way: Way) -> bool:
        """Whether it cuts no mirrored state. One that is so only by default is split next time."""
        mirrored = {
            self._stored(x): axis
            for x, axis in zip(node.inputs, way.inputs, strict=True)
            if x.pool and axis is not None and self._of(x) is Whole.MIRRORED
        }
        self.lessons |= {x: axis for x, axis in mirrored.items() if x not in self._settled}
        return not mirrored

    def _share(self, node: Node, way: Way) -> Cut:
        cut = Cut()
        for tensor, axis in zip(node.inputs, way.inputs, strict=True):
            if axis is not None:
                if isinstance(placement := self._of(tensor), Split):
                    placement.cut.join(cut)
                elif tensor.pool:
                    self.placed.tensors[self._stored(tensor)] = Split(axis, cut)
                _constrain(cut, tensor, axis)
        if way.output is not None:
            _constrain(cut, node.outputs[-1], way.output)
        return cut

    def _addends(self, node: Node) -> tuple[Tensor, ...]:
        """A residual or a bias then joins one member's sum, where it fuses with the product."""
        return tuple(
            x
            for x in (node.inputs if node.op is ir.add else ())
            if self._of(x) is Whole.PARTIAL
            and len(self._graph.readers[x]) == 1
            and x.type == node.types[0]
        )


def _whole(node: Node) -> list[None]:
    return [None] * len(node.inputs)


def _is_fixed(node: Node, way: Way) -> bool:
    """Whether it leaves run-time lengths whole."""
    cut = zip((*node.inputs, node.outputs[-1]), (*way.inputs, way.output), strict=True)
    return not any(axis is not None and isinstance(x.shape[axis], Dim) for x, axis in cut)


def _is_lookup(node: Node) -> bool:
    """Of embeddings, by the caller's ids. The table is cut by rows, as the output head is, so a
    tied one is held once. Other tables, such as experts' biases, are not worth an exchange."""
    if node.op is not ir.gather or node.attrs["axis"] != 0:
        return False
    table, indices = node.inputs
    stored = isinstance(table.origin, Weight) and table.dtype is not ir.I32
    return stored and len(table.shape) == 2 and not isinstance(indices.origin, Node | Weight)


def _routers(graph: Graph) -> Iterator[Node]:
    """The products that score experts. They are small, and a split would cost an exchange."""
    for node in graph.nodes:
        if node.op is ir.route:
            origin = node.inputs[0].origin
            while isinstance(origin, Node) and origin.op in (ir.add, ir.mul):
                origin = origin.inputs[0].origin
            if isinstance(origin, Node) and origin.op is ir.matmul:
                yield origin


def _constrain(cut: Cut, tensor: Tensor, axis: int) -> None:
    block = tensor.dtype.block if axis == len(tensor.shape) - 1 else 1
    cut.divide(tensor.type.bounds[axis] // block)
    if isinstance(tensor.origin, Weight):
        cut.root.stored[tensor.origin.name, tensor.type, axis] = tensor.type.nbytes
    elif pool := tensor.pool:
        cut.root.stored[pool.name, tensor.type, axis] = 0
