"""Counts the arithmetic of a prefill, from the model's graph."""

import math

from ferrule import ir
from ferrule.compiler.prune import prune_rows
from ferrule.engine.cache import CacheLayout
from ferrule.engine.graphs import load_network, step_graph
from ferrule.weights import Checkpoint


def prefill_multiply_adds(checkpoint: Checkpoint, tokens: int) -> int:
    """Those with weight matrices. Once pruned, the head and most of the last layer see one row."""
    layout = CacheLayout(ir.F32, context=2)
    graph = prune_rows(step_graph(load_network(checkpoint), layout, tokens=2, outputs=1))
    total = 0
    for node in graph.nodes:
        if node.op is ir.matmul and isinstance(node.inputs[1].origin, ir.Weight):
            x, w = node.inputs
            rows, *rest = x.type.bounds
            total += (tokens if rows > 1 else 1) * math.prod(rest) * w.type.bounds[-2]
        elif node.op in (ir.expert_matmul, ir.expert_sum):
            (rows, slots), w = node.inputs[1].type.bounds, node.inputs[-1]
            total += (tokens if rows > 1 else 1) * slots * math.prod(w.type.bounds[1:])
    return total
