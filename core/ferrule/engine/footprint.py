"""The memory that a model needs, worked out from its graph with no device involved."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.engine.graphs import PAGE_SIZE, cache_layout, load_network, step_graph
from ferrule.engine.options import LoadOptions
from ferrule.ir import Graph, Tensor, Weight
from ferrule.weights import Checkpoint


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes, with weights as the file stores them."""

    weights: int
    weights_per_token: int
    """What a decode step reads: all but the tables in which it only looks a row up."""
    kv_per_token: int
    context: int
    kv_at_context: int


def footprint(checkpoint: Checkpoint, options: LoadOptions) -> Footprint:
    network = load_network(checkpoint)
    layout = cache_layout(network, options)
    graph = step_graph(network, layout, tokens=1, outputs=1)
    page = sum(_page_bytes(pool) for pool in graph.states.values())
    return Footprint(
        weights=sum(weight.nbytes for weight in checkpoint.tensors.values()),
        weights_per_token=sum(weight.nbytes for weight in _read_whole(graph)),
        kv_per_token=page // PAGE_SIZE,
        context=layout.context,
        kv_at_context=page * layout.pages_per_sequence,
    )


def _page_bytes(pool: Tensor) -> int:
    return pool.dtype.nbytes([size for size in pool.shape if isinstance(size, int)])


def _read_whole(graph: Graph) -> set[Weight]:
    return {
        tensor.origin
        for node in graph.nodes
        if node.op.name != "gather"
        for tensor in node.inputs
        if isinstance(tensor.origin, Weight)
    }
