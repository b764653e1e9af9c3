from collections import Counter

import numpy as np
import pytest

from ferrule import ir
from ferrule.compiler.decompose import decode_weight, decompose
from ferrule.compiler.fuse import FUSIONS, fuse
from ferrule.compiler.partition import partition
from ferrule.compiler.prune import prune_rows
from ferrule.ir.ops.gates import ACTIVATIONS
from tests.compiler.graphs import assert_means, interpreted, layer, layer_steps, mixture

X, ROWS = ir.input("x", (ir.Dim("t", 4), 2)), ir.input("rows", [1], ir.I32)
GAIN = ir.constant([1.0, 2.0], "g")
A, B = (ir.constant(np.eye(2), name) for name in "ab")


def text(graph):
    """The lines of its nodes and results, without their types."""
    lines = (line.partition(" : ")[0] for line in str(graph).splitlines())
    kept = (line for line in lines if not line.endswith(("= input", "= state")))
    return [line.replace(":f32[2, 2]", "").replace(":f32[2]", "") for line in kept]


def ops(graph):
    return Counter(node.op.name for node in graph.nodes)


def fused(graph):
    return fuse(graph, lambda node: True)


def test_fuse_text():
    normed = ir.rms_norm(X, GAIN, eps=0.5)
    up, gate = ir.matmul(normed, A), ir.matmul(normed, B)
    graph = ir.Graph({"y": ir.matmul(ir.glu(gate, up), A) + X})
    assert text(graph) == [
        "%0 = rms_norm(%x, @g, eps=0.5)",
        "%1 = matmul(%0, @a)",
        "%2 = matmul(%0, @b)",
        "%3 = glu(%2, %1, activation=silu)",
        "%4 = matmul(%3, @a)",
        "%5 = add(%4, %x)",
        "output y = %5",
    ]
    assert text(fused(graph)) == [
        "%0 = norm_glu(%x, @g, @b, @a, activation=silu, eps=0.5)",
        "%1 = matmul_add(%0, %x, @a)",
        "output y = %1",
    ]


@pytest.mark.parametrize("name", FUSIONS)
def test_a_fusion_fires_can_be_switched_off_and_keeps_the_meaning(name):
    graph = mixture(288) if name == "expert_glu" else layer()
    forms = fused(graph), fuse(graph, lambda node: node.op.name != name)
    assert [name in ops(form) for form in forms] == [True, False]
    for form in forms:
        assert_means(interpreted(form), graph, layer_steps())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_fused_gate_keeps_its_activation(activation):
    normed = ir.rms_norm(X, GAIN, eps=0.5)
    dense = ir.Graph({"y": ir.glu(*(ir.matmul(normed, w) for w in (A, B)), activation=activation)})
    sparse = mixture(activation=activation)
    assert (ops(fused(dense))["norm_glu"], ops(fused(sparse))["expert_glu"]) == (1, 1)
    assert_means(interpreted(fused(dense)), dense, [{"x": np.arange(6).reshape(3, 2) - 2}])
    assert_means(interpreted(fused(sparse)), sparse, layer_steps())


@pytest.mark.parametrize("count", [5, 288])
def test_routing_is_one_node_for_any_count_and_equals_its_primitives(count):
    graph = fused(mixture(count))
    plain = decompose(graph, lambda n: n.op.decompose and "no", decode_weight, lambda *_: None)
    assert [(ops(form)["route"], ops(form)["top_k"]) for form in (graph, plain)] == [(1, 0), (0, 1)]
    assert_means(interpreted(plain), graph, layer_steps())


@pytest.mark.parametrize("differing", ["x", "ids", "a bias", "a second reader"])
def test_experts_are_fused_only_if_gate_and_up_are_plain_twins(differing):
    ids, stack = ir.input("ids", (X.shape[0], 2), ir.I32), ir.constant(np.ones((3, 2, 2)))
    gates = ir.expert_matmul(X, ids, stack)
    ups = ir.expert_matmul(
        -X if differing == "x" else X, 2 - ids if differing == "ids" else ids, stack
    )
    y = ir.glu(gates, ups + GAIN if differing == "a bias" else ups)
    graph = ir.Graph({"y": y + ups if differing == "a second reader" else y})
    assert text(fused(graph)) == text(graph)


def test_a_value_that_is_needed_elsewhere_is_not_fused_away():
    normed = ir.rms_norm(X, GAIN, eps=0.5)
    product = ir.matmul(normed, A)
    graph = ir.Graph({"normed": normed, "product": product, "sum": product + X})
    assert text(fused(graph)) == text(graph)


def test_a_broadcast_addend_is_no_residual():
    graph = ir.Graph({"y": ir.matmul(X, A) + GAIN})
    assert text(fused(graph)) == text(graph)


def test_a_read_of_state_is_not_put_off_past_an_update():
    pool = ir.state("pool", (2, 2))
    product = ir.matmul(pool, A)
    updated = ir.scatter(pool, ROWS, ir.constant([[1.0, 2.0]]))
    graph = ir.Graph({"y": product + B}, [updated])
    assert text(fused(graph)) == text(graph)


def test_decompose_text():
    half = ir.constant(ir.Weight("h", ir.F16, (2, 2), ir.F16.encode(np.eye(2))))
    graph = ir.Graph({"y": ir.glu(X, ir.matmul(X, half))})
    assert text(graph) == [
        "%0 = matmul(%x, @h:f16[2, 2])",
        "%1 = glu(%x, %0, activation=silu)",
        "output y = %1",
    ]

    def declines(node):
        if node.inputs[-1].dtype is ir.F16:
            return "no halves"
        return "no kernel" if node.op in (ir.glu, ir.exp) else None

    reports = []
    after = decompose(graph, declines, decode_weight, lambda _, why: reports.append(why))
    assert text(after) == [
        "%0 = matmul(%x, @h)",
        "%1 = mul(%x, -1.0)",
        "%2 = exp(%1)",
        "%3 = add(%2, 1.0)",
        "%4 = div(%x, %3)",
        "%5 = mul(%4, %0)",
        "output y = %5",
    ]
    assert reports == ["no halves; its weights are decoded to f32", "no kernel"]


def test_partition_text():
    first = ir.sin(X)
    graph = ir.Graph({"first": first, "y": ir.exp(first) + first})
    parts = partition(graph, lambda node: "host" if node.op is ir.exp else "device")
    assert [(device, text(part)) for device, part in parts] == [
        ("device", ["%0 = sin(%x)", "output first = %0"]),
        ("host", ["%0 = exp(%first)", "output cut.0 = %0"]),
        ("device", ["%0 = add(%cut.0, %first)", "output y = %0"]),
    ]


def test_prune_text():
    shared = ir.sin(X)
    graph = ir.Graph({"all": shared, "y": ir.gather(ir.matmul(shared, A) + GAIN, ROWS)})
    assert text(graph)[:4] == [
        "%0 = sin(%x)",
        "%1 = matmul(%0, @a)",
        "%2 = add(%1, @g)",
        "%3 = gather(%2, %rows, axis=0)",
    ]
    assert text(prune_rows(graph))[:4] == [
        "%0 = sin(%x)",
        "%1 = gather(%0, %rows, axis=0)",
        "%2 = matmul(%1, @a)",
        "%3 = add(%2, @g)",
    ]


def test_pruning_narrows_attention_but_not_cache_writes():
    pruned = prune_rows(layer())
    nodes = {node.op: node for node in pruned.nodes}
    names = [nodes[op].inputs[1].shape[0].name for op in (ir.cache_write, ir.attention, ir.glu)]
    assert names == ["tokens", "wanted", "wanted"]
    assert_means(interpreted(pruned), layer(), layer_steps())


def test_pruning_narrows_the_router_and_the_experts():
    pruned = prune_rows(mixture())
    assert {node.types[0].dim.name for node in pruned.nodes} == {"wanted"}
    assert_means(interpreted(pruned), mixture(), layer_steps())


def test_pruning_stops_at_an_op_that_mixes_rows():
    y = ir.exp(X)
    graph = ir.Graph({"y": ir.gather(y / ir.reduce_sum(y, axis=0), ROWS)})
    steps = [{"x": np.arange(6).reshape(3, 2), "rows": [1]}]
    assert_means(interpreted(prune_rows(graph)), graph, steps)
