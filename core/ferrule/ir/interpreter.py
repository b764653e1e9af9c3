"""Runs a graph on its ops' NumPy references: the meaning that every backend is held to."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping

import numpy as np

from ferrule.errors import InputError
from ferrule.ir.dtypes import Array, array_type
from ferrule.ir.graph import Graph
from ferrule.ir.op import several
from ferrule.ir.tensor import Input, Node, State, Tensor
from ferrule.ir.weight import Weight


def evaluate(
    graph: Graph, inputs: Mapping[str, Array], states: MutableMapping[str, Array] | None = None
) -> dict[str, Array]:
    """Gives the graph's outputs. `states` holds decoded pools: missing ones start as zeros, and
    updated ones are replaced."""
    if missing := graph.inputs.keys() - inputs.keys():
        raise InputError(f"These inputs are missing: {', '.join(sorted(missing))}.")
    states = {} if states is None else states
    values = {tensor: _as_type(inputs[name], tensor) for name, tensor in graph.inputs.items()}
    for name, tensor in graph.states.items():
        if name not in states:
            states[name] = np.zeros(tensor.type.bounds, array_type(tensor.dtype))
        values[tensor] = states[name]
    outputs = run_nodes(graph, values)
    for node in graph.nodes:
        if node.op.updates and (pool := node.outputs[0].pool):
            states[pool.name] = values[node.outputs[0]]
    return dict(zip(graph.outputs, outputs, strict=True))


def run_nodes(graph: Graph, values: dict[Tensor, Array]) -> tuple[Array, ...]:
    """Extends `values`, which holds the inputs and states, to every tensor; gives the outputs."""
    for tensor in graph.constants:
        assert isinstance(tensor.origin, Weight)
        values[tensor] = tensor.origin.values()
    for node in graph.nodes:
        with np.errstate(all="ignore"):
            results = _run_node(node, [values[tensor] for tensor in node.inputs])
            for output, result in zip(node.outputs, results, strict=True):
                if output.pool:  # A pool holds only what its type can store.
                    result = output.dtype.decode(output.dtype.encode(result), result.shape)
                values[output] = _as_type(result, output)
    return tuple(values[tensor] for tensor in graph.outputs.values())


def _run_node(node: Node, arguments: list[Array]) -> tuple[Array, ...]:
    if node.op.evaluate:
        return several(node.op.evaluate(*arguments, **node.attrs))
    assert node.op.decompose
    leaves = [
        Tensor(tensor.type, (State if tensor.pool else Input)(str(i)))
        for i, tensor in enumerate(node.inputs)
    ]
    results = several(node.op.decompose(*leaves, **node.attrs))
    values = dict(zip(leaves, arguments, strict=True))
    run_nodes(Graph({}, results), values)
    return tuple(values[result] for result in results)


def _as_type(array: Array, tensor: Tensor) -> Array:
    return np.asarray(array, array_type(tensor.dtype))
