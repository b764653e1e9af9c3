"""The memory that a model needs, worked out from its graph with no device involved."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import ir
from ferrule.engine.cache import PAGE_SIZE, PAGES, cache_layout, entry_bytes
from ferrule.engine.graphs import load_network, step_graph
from ferrule.engine.options import LoadOptions
from ferrule.ir import Graph, Weight
from ferrule.weights import Checkpoint


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes, with weights as the file stores them."""

    weights: int
    weights_per_token: int
    """What a decode step reads: all but the tables in which it only looks a row up, and the experts
    that it does not choose."""
    kv_per_token: int
    """Of the layers that keep every token."""
    context: int
    kv_at_context: int
    """With recurrent states, and with no more of a sliding layer's keys than a step needs."""


def footprint(checkpoint: Checkpoint, options: LoadOptions) -> Footprint:
    network = load_network(checkpoint)
    layout = cache_layout(network, options)
    graph = step_graph(network, layout, tokens=1, outputs=1)
    entries = entry_bytes(graph.states.values())
    return Footprint(
        weights=sum(weight.nbytes for weight in checkpoint.tensors.values()),
        weights_per_token=sum(_bytes_read(graph).values()),
        kv_per_token=entries[PAGES.name] // PAGE_SIZE,
        context=layout.context,
        kv_at_context=sum(nbytes * layout.per_sequence(dim) for dim, nbytes in entries.items()),
    )


def _bytes_read(graph: Graph) -> dict[Weight, int]:
    read = {}
    for node in graph.nodes:
        for weight in (tensor.origin for tensor in node.inputs if node.op is not ir.gather):
            if isinstance(weight, Weight):
                read[weight] = weight.nbytes
                if node.op in (ir.expert_matmul, ir.expert_sum):
                    read[weight] = weight.nbytes // weight.shape[0] * node.inputs[1].width
    return read
