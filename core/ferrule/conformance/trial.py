"""Runs graphs on the device and on the references, and compares all that they give and store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ferrule.conformance import tolerances
from ferrule.conformance.bounds.floats import meaning
from ferrule.conformance.case import Mismatch, expect
from ferrule.conformance.rig import LARGE, NAN, Compiled, Rig
from ferrule.conformance.target import Target
from ferrule.ir import Array, Graph, Node, Tensor, hadamard
from ferrule.ir.interpreter import run_nodes

Step = tuple[Graph, Mapping[str, Array]]

_UNWRITTEN = (
    " Those are the bits that the suite fills memory with, so the value was never written, or was"
    " computed from one that was not."
)


@dataclass(frozen=True)
class Trial:
    steps: Sequence[Step]
    pools: Mapping[str, Array] = field(default_factory=dict)
    """The values that each state starts with. One that is not here starts as zeros."""
    whole: bool = False
    """Whether the graphs are optimized, held to one overall tolerance, and keep their states from
    step to step. If not, each result is of one op on exact values, and has that op's tolerance."""

    def check(self, target: Target) -> None:
        self.run(Rig(target))

    def run(self, rig: Rig) -> None:
        graphs = dict.fromkeys(graph for graph, _ in self.steps)
        compiled = {graph: rig.compile(graph, optimize=self.whole) for graph in graphs}
        pools = self._install(rig)
        for number, (graph, inputs) in enumerate(self.steps, 1):
            try:
                stored = self._step(rig, compiled[graph], graph, inputs, pools)
            except Mismatch as mismatch:
                extents = compiled[graph].extents(inputs, rig.pool_extents)
                lengths = "".join(f", {name}={length}" for name, length in extents.items())
                raise Mismatch(f"Run {number}{lengths}. {mismatch}") from None
            if self.whole:  # The reference goes on from the device's state, so errors do not add.
                pools.update(stored)
            else:
                _restore(rig, pools, stored)

    def _install(self, rig: Rig) -> dict[str, Array]:
        """Makes the pools, and gives their bytes."""
        pools = {}
        for name, x in {n: x for graph, _ in self.steps for n, x in graph.states.items()}.items():
            values = self.pools[name] if name in self.pools else np.zeros(x.type.bounds)
            with np.errstate(all="ignore"):
                pools[name] = x.dtype.encode(values)
            rig.replace_pool(name, pools[name])
            if x.type.dim:
                rig.pool_extents[x.type.dim.name] = len(values)
        return pools

    def _step(
        self,
        rig: Rig,
        compiled: Compiled,
        graph: Graph,
        inputs: Mapping[str, Array],
        pools: Mapping[str, Array],
    ) -> dict[str, Array]:
        """Runs twice from the same state, and gives the bytes of the states afterwards."""
        outputs = rig.run(compiled, inputs)
        stored = {name: rig.read_pool(name) for name in graph.states}
        values = {tensor: inputs[name] for name, tensor in graph.inputs.items()}
        values.update((x, _decoded(x, pools[name])) for name, x in graph.states.items())
        run_nodes(graph, values)
        allow = tolerances.overall(graph, values) if self.whole else tolerances.by_op(values)
        for name, x in graph.outputs.items():
            compare(f"Output {name} of {_maker(x)}", outputs[name], values[x], allow(x))
        latest = {x.pool.name: x for x in graph.tensors() if x.pool}
        for name, x in latest.items():
            if x is graph.states[name]:
                expect((stored[name] == pools[name]).all(), f"It changed {name}, a state it reads.")
            else:
                actual, values[x] = _unturned(x, _decoded(x, stored[name])), _unturned(x, values[x])
                compare(f"State {name} after {_maker(x)}", actual, values[x], allow(x))

        _restore(rig, pools, stored)
        again = rig.run(compiled, inputs, LARGE)
        pairs = [(f"Output {name}", outputs[name], again[name]) for name in outputs]
        pairs += [(f"State {name}", stored[name], rig.read_pool(name)) for name in stored]
        for subject, first, second in pairs:
            expect(
                first.tobytes() == second.tobytes(),
                f"{subject} has other bits in a second run: a race, or a read of unwritten memory.",
            )
        return stored


def compare(subject: str, actual: Array, expected: Array, allowed: Array | float = 0) -> None:
    """An infinity or a NaN must be matched by the same."""
    with np.errstate(invalid="ignore"):
        near = np.abs(actual.astype(np.float64) - expected) <= allowed
    near &= np.isfinite(expected) & np.isfinite(actual)
    wrong = ~(near | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))
    if wrong.any():
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        unwritten = actual[at].tobytes() == np.uint32(NAN).tobytes()
        raise Mismatch(
            f"{subject}: {wrong.sum()} of {wrong.size} values are wrong. At {list(at)} it has "
            f"{actual[at]:.9g}, and must be within {np.broadcast_to(allowed, wrong.shape)[at]:.2g} "
            f"of {expected[at]:.9g}.{_UNWRITTEN * unwritten}"
        )


def _maker(tensor: Tensor) -> str:
    """Its node, with attributes as the guide writes them."""
    node = tensor.origin
    if not isinstance(node, Node):
        return repr(tensor)
    attrs = ", ".join(f"{name}={value!r}" for name, value in node.attrs.items() if name != "body")
    inputs = ", ".join(map(repr, node.inputs))
    return f"{node.op.name}({inputs}; {attrs})" if attrs else f"{node.op.name}({inputs})"


def _decoded(pool: Tensor, data: Array) -> Array:
    row = pool.type.bounds[1:]
    with np.errstate(invalid="ignore"):
        return pool.dtype.decode(data, (len(data) // pool.dtype.nbytes(row), *row))


def _unturned(pool: Tensor, values: Array) -> Array:
    """A whole graph's bound is for the model's own values. The rows of a product with a block
    format may share an error, and a Hadamard turn adds it up in one place, so it is undone."""
    assert isinstance(pool.origin, Node)
    turn = pool.origin.inputs[1].origin
    if isinstance(turn, Node) and turn.op is hadamard:
        return meaning("hadamard", values, **turn.attrs)
    return values


def _restore(rig: Rig, pools: Mapping[str, Array], stored: Mapping[str, Array]) -> None:
    for name, contents in stored.items():
        if (contents != pools[name]).any():
            rig.write_pool(name, pools[name])
