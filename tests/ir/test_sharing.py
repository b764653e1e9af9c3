"""What lets devices and processes share a graph: ops' ways, weights' parts, and pickling."""

import itertools
import math
import pickle

import numpy as np
import pytest

from ferrule import GraphError, ir
from ferrule.conformance.draws import random_weight
from ferrule.ir.interpreter import run_nodes
from ferrule.ir.op import several
from ferrule.ir.tensor import OPS
from tests.ir.cases import CASES, make_case
from tests.ir.paged_batch import BATCHES
from tests.ir.test_ops import on_primitives
from tests.ir.weights import gguf_values

WHOLE = {"scan", "route", "cross_entropy"}


def test_every_way_of_every_op_gives_the_whole_result():
    cases = [(case.graph, case.inputs) for name in CASES for case in [make_case(name, 9)]]
    cases += [
        (batch.graph(inputs), inputs) for batch in BATCHES.values() for inputs in [batch.inputs()]
    ]
    tried = set()
    for graph, inputs in cases:
        values = {x: np.asarray(inputs[name]) for name, x in graph.inputs.items()}
        values |= {x: np.zeros(x.type.bounds, np.float32) for x in graph.states.values()}
        run_nodes(graph, values)
        for node in graph.nodes:
            if node.op.updates and node.inputs[0].dtype is not ir.F32:
                continue
            for way in node.op.ways(*node.inputs, **node.attrs):
                if check_way(node, way, values):
                    tried.add(node.op.name)
    assert tried == {name for name, op in OPS.items() if op.evaluate} - WHOLE


def check_way(node, way, values):
    """An updated state stays cut as it was."""
    outputs = [(y, way.inputs[0] if y.pool else way.output) for y in node.outputs[::-1]]
    axes = [(values[x], axis) for x, axis in (*zip(node.inputs, way.inputs, strict=True), *outputs)]
    count = math.gcd(*(array.shape[axis] for array, axis in axes if axis is not None))
    if count < 2:
        return False
    cut = [[a] * count if axis is None else np.split(a, count, axis) for a, axis in axes]
    given = len(node.inputs)
    attrs = {"shape": cut[given][0].shape} if node.op is ir.reshape else node.attrs
    with np.errstate(all="ignore"):
        shares = [node.op.evaluate(*each, **attrs) for each in zip(*cut[:given], strict=True)]
    results = zip(*(several(share)[::-1] for share in shares), strict=True)
    for parts, (whole, axis) in zip(results, axes[given:], strict=True):
        joined = sum(parts) if axis is None else np.concatenate(parts, axis)
        np.testing.assert_allclose(joined, whole, atol=1e-5, rtol=1e-5, err_msg=f"{node} {way}")
    return True


@pytest.mark.parametrize("dtype", [ir.F16, ir.Q8_0, ir.Q4_K], ids=str)
def test_parts_of_parts_are_numpys_slices(dtype):
    flat = random_weight(np.random.default_rng(0), dtype, 12, 1024)
    weight = ir.Weight("w", dtype, (3, 4, 1024), flat.data)
    cuts = (0, 1, 3), (1, 1, 2), (2, 256, 1024), (2, 256, 512)
    for order in itertools.permutations(cuts, 3):
        part, again, expected = weight, weight, gguf_values(weight)
        for axis, start, stop in order:
            if stop <= part.shape[axis]:
                part, again = part.part(axis, start, stop), again.part(axis, start, stop)
                expected = expected.take(range(start, stop), axis)
        np.testing.assert_array_equal(gguf_values(part), expected)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(part)).data, part.data)
        assert len({part, again, weight}) == 2
    assert np.shares_memory(weight.part(0, 1, 2).data, weight.data)
    assert weight.part(1, 0, 4) is weight


@pytest.mark.parametrize(
    "cut", [(1, 0, 16), (1, 16, 64), (0, 1, 1), (0, 0, 3), (2, 0, 1), (-1, 0, 32)]
)
def test_a_part_must_be_whole_blocks_inside_the_weight(cut):
    with pytest.raises(GraphError, match="has no part"):
        random_weight(np.random.default_rng(0), ir.Q8_0, 2, 64).part(*cut)


@pytest.mark.parametrize("name", CASES)
def test_a_pickled_graph_means_the_same(name):
    case = make_case(name, 5)
    for graph in (case.graph, on_primitives(case.graph)):
        case.check(ir.evaluate(pickle.loads(pickle.dumps(graph)), case.inputs))


def test_a_deep_graph_is_pickled():
    y = ir.input("x", [1])
    for _ in range(3000):
        y = ir.sin(y)
    assert len(pickle.loads(pickle.dumps(ir.Graph({"y": y}))).nodes) == 3000
