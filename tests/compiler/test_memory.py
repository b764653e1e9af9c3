import itertools
import time

import pytest

from ferrule import ir, runtime
from ferrule.compiler.memory import plan_memory
from ferrule.conformance.graphs import random_graph, random_steps
from ferrule.plugin import ALIGNMENT, Slot
from tests.compiler.graphs import assert_means


def owner(tensor):
    while isinstance(tensor.origin, ir.Node) and tensor.origin.op is ir.reshape:
        tensor = tensor.origin.inputs[0]
    return tensor


@pytest.mark.parametrize("seed", range(40))
def test_live_tensors_never_overlap(seed):
    graph = random_graph(seed)
    plan = plan_memory(graph)
    lives = {tensor: [-1, -1] for tensor in graph.inputs.values()}
    for now, node in enumerate(graph.nodes):
        body = node.attrs.get("body")
        inner = [x for inside in body.graph.nodes for x in inside.outputs] if body else []
        for tensor in map(owner, (*node.inputs, *node.outputs, *inner)):
            if tensor.pool:
                assert plan.slots[tensor] == Slot(1 + list(graph.states).index(tensor.pool.name), 0)
            elif tensor in plan.slots:
                lives.setdefault(tensor, [now, now, tensor in inner])[1] = now
    for tensor in graph.outputs.values():
        lives[owner(tensor)][1] = len(graph.nodes)
    spans = {x: (plan.slots[x].offset, plan.slots[x].offset + x.type.nbytes) for x in lives}
    assert all(start % ALIGNMENT == 0 and end <= plan.arena_bytes for start, end in spans.values())
    for a, b in itertools.combinations(lives, 2):
        in_one_body = lives[a][2:] == lives[b][2:] == [True]
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1] and not in_one_body:
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


@pytest.mark.parametrize("seed", range(40))
def test_a_compiled_graph_equals_its_interpretation(seed):
    graph = random_graph(seed)
    with runtime.compile(graph, "cpu", threads=1) as compiled:
        assert_means(compiled, graph, random_steps(seed))


def test_a_chain_takes_turns_on_two_blocks():
    x = ir.input("x", [ALIGNMENT])
    for _ in range(20):
        x = ir.sin(x).reshape(ALIGNMENT)
    assert plan_memory(ir.Graph({"y": x})).arena_bytes == 2 * x.type.nbytes


def test_many_live_tensors_are_planned_in_linear_time():
    values = [ir.input("x", [1])]
    for _ in range(30_000):
        values.append(ir.sin(values[-1]))
    graph, start = ir.Graph({"y": ir.concat(*values)}), time.process_time()
    slots = plan_memory(graph).slots
    assert time.process_time() - start < 5  # A search of the blocks is 450 million steps.
    assert [slots[x].offset for x in values] == [at * ALIGNMENT for at in range(len(values))]
