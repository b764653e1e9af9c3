"""A device declines what it does not know, and is independent of any other."""

from __future__ import annotations

import contextlib
import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ferrule import ir
from ferrule.conformance import ops
from ferrule.conformance.case import Mismatch, expect, seeded
from ferrule.conformance.contract.executables import keeps_state
from ferrule.conformance.paged_batch import PagedBatch
from ferrule.conformance.rig import Rig, read
from ferrule.conformance.target import Target
from ferrule.conformance.trial import compare
from ferrule.errors import InputError
from ferrule.ir import Node


@functools.cache
def _examples() -> list[Node]:
    """A valid node of every op."""
    found: dict[str, Node] = {}
    for family in ops.FAMILIES:
        if family.name.split("/")[1] not in found:
            first = {key: values[0] for key, values in family.axes.items()}
            graph, _ = family.build(seeded(family.name), **first).steps[0]
            found.update((node.op.name, node) for node in graph.nodes)
    return list(found.values())


def _expect_declined(target: Target, node: Node, subject: str) -> None:
    reason = target.device().declines(node)
    expect(isinstance(reason, str) and reason, f"It does not decline {subject}, with a reason.")


def declines_unknown_ops(target: Target) -> None:
    for node in _examples():
        op = copy.copy(node.op)  # Declaring one would add it to the IR.
        op.name = f"future_{op.name}"
        _expect_declined(target, Node(op, node.inputs, node.attrs, node.types), op.name)


def declines_unknown_attributes(target: Target) -> None:
    for node in _examples():
        extended = Node(node.op, node.inputs, {**node.attrs, "future": 1}, node.types)
        _expect_declined(target, extended, f"{node.op.name} with an unknown attribute")


def independent(target: Target) -> None:
    """Closing one, even twice and with a buffer alive, leaves the others alone."""
    data = np.arange(100, dtype=np.uint8)
    kept = target.device().allocate(len(data))
    kept.write(0, data)
    other = target.open()
    try:
        late = other.allocate(len(data))
        late.write(0, data)
    finally:
        other.close()
    other.close()
    del late
    compare("After another device closed, a buffer", read(kept, 0, len(data)), data)
    keeps_state(target)


def another_thread(target: Target) -> None:
    with ThreadPoolExecutor(1) as thread:
        thread.submit(keeps_state, target).result()


def bad_cache_indices(target: Target) -> None:
    """A slot, sequence, page or end that is out of range may raise `InputError` or give any values,
    but the next run must be right."""
    batch = PagedBatch(((20, 2),), 32, 32, kv_heads=1, group=1)
    inputs, rig = batch.inputs(), Rig(target)
    graph = batch.graph_over_pools(inputs, 16)
    slots = ir.input("slots", [2], ir.I32)
    write = ir.cache_write(graph.states["k"], ir.constant(np.ones((2, 1, 32))), slots)
    attend, store = rig.compile(graph), rig.compile(ir.Graph({}, [write]))

    def clean() -> ir.Array:
        for name, values in batch.pools(inputs).items():
            rig.replace_pool(name, ir.F16.encode(values))
            rig.pool_extents["pages"] = len(values)
        return rig.run(attend, inputs)["out"]

    expected = clean()
    for name in ("slots", "sequences", "table", "ends"):
        for bad in (-1, 1000, 2**31 - 1):
            spoiled = {**inputs, name: np.full_like(inputs.get(name, inputs["ends"]), bad)}
            try:
                with contextlib.suppress(InputError):
                    rig.run(store if name == "slots" else attend, spoiled)
                rig.read_pool("k")  # It checks the bytes past the end.
                compare("The next run", clean(), expected)
            except Mismatch as mismatch:
                raise Mismatch(f"With {name} of {bad}. {mismatch}") from None


CHECKS = (
    declines_unknown_ops,
    declines_unknown_attributes,
    independent,
    another_thread,
    bad_cache_indices,
)
