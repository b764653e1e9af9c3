import itertools

import numpy as np
import pytest

from ferrule import ir
from ferrule.conformance.graphs import random_graph, random_steps
from ferrule.errors import BackendError, GraphError, InputError
from ferrule.scheduler import CompiledGraph, Remark
from ferrule_cpu.backend import CpuBackend
from tests.compiler.graphs import assert_means, layer, layer_steps
from tests.plugin.fakes import FakeBackend, schedule, without

X = ir.input("x", [ir.Dim("t", 4)])


def compiled_ops(backend):
    return {node.op for (program,) in backend.called("compile") for node in program.graph.nodes}


def test_a_layer_runs_on_primitives_alone():
    backend = FakeBackend(lambda node: node.op.decompose and "a composite")
    with CompiledGraph(layer(), schedule(backend, strict=True)) as compiled:
        assert_means(compiled, layer(), layer_steps())
    assert not any(op.decompose for op in compiled_ops(backend))
    counts = {"rms_norm": 2, "rope": 2, "cache_write": 2, "attention": 1, "glu": 1}
    assert set(compiled.placement.decomposed) == {
        Remark(op, "a composite", count) for op, count in counts.items()
    }
    assert compiled.placement.fallbacks == ()


def test_a_declined_format_is_decoded_once_for_all_plans():
    backend = FakeBackend(
        lambda n: "no blocks" if any(x.dtype.quantized for x in n.inputs) else None
    )
    graph, scheduler = layer(ir.Q4_0), schedule(backend, strict=True)
    with CompiledGraph(graph, scheduler) as compiled:
        assert_means(compiled, graph, layer_steps())
        scheduler.plan("another", lambda: graph)
    assert [w.dtype for w, _ in backend.called("upload") if w.name == "w"] == [ir.F32] * 7
    reason = "no blocks; its weights are decoded to f32"
    assert compiled.placement.decomposed == (Remark("matmul", reason, 7),)


def test_declined_primitives_fall_back_to_the_host():
    backend = without("sin", "glu", "norm_glu", "exp")
    with CompiledGraph(layer(), schedule(backend, CpuBackend())) as compiled:
        assert_means(compiled, layer(), layer_steps())
    assert not compiled_ops(backend) & {ir.sin, ir.exp}
    assert compiled.placement.fallbacks == tuple(
        Remark(op, "no kernel", 1) for op in ("sin", "exp")
    )
    # The angles come first, so they join `sin` on the host, and only `exp` cuts the device's work.
    assert len(backend.called("compile")) == 2
    assert compiled.placement.ops["cpu:0"] == 5 + 1


@pytest.mark.parametrize("seed", range(20))
def test_values_and_state_survive_any_cuts(seed):
    graph = random_graph(seed)
    declined = np.random.default_rng(seed).choice(["sin", "cos", "reshape", "concat", "scan"], 2)
    with CompiledGraph(graph, schedule(without(*declined), CpuBackend())) as compiled:
        assert_means(compiled, graph, random_steps(seed))


def test_a_loop_goes_where_its_whole_body_can_run():
    graph = ir.Graph({"y": ir.loop(lambda _, x: [ir.sin(x)], ir.constant(2), X, limit=2)[0]})
    with CompiledGraph(graph, schedule(without("sin"), CpuBackend())) as compiled:
        assert compiled.placement.ops == {"cpu:0": 1}


@pytest.mark.parametrize(
    ("declined", "strict", "message"),
    [
        (["cos"], True, r"fake:0 cannot run cos\(.*no kernel\. strict=True"),
        (["cache_write", "scatter"], True, r"cannot run scatter\(.*strict=True"),
        (["sin"], False, "Nor can the host: no kernel"),
    ],
)
def test_what_cannot_fall_back_is_an_error(declined, strict, message):
    host = without("sin", name="host", kinds=({"host": True},))
    with pytest.raises(BackendError, match=message):
        schedule(without(*declined), host, strict=strict).plan(0, layer)


@pytest.mark.parametrize(
    "outputs",
    [
        {},
        {"y": X},
        {"x": X, "again": X},
        {"y": X, "z": ir.cos(ir.sin(X))},
        {"cut.0": ir.cos(ir.sin(ir.cos(X))), "again": (twice := ir.sin(X)), "and again": twice},
        {"x": (first := ir.sin(X)), "y": ir.cos(first) + X, "z": X},
    ],
    ids=["nothing", "renamed", "twice", "beside a cut", "named as a cut", "named as an input"],
)
def test_inputs_as_outputs(outputs):
    graph, x = ir.Graph(outputs), np.arange(3, dtype=np.float32)
    with CompiledGraph(graph, schedule(without("sin"), CpuBackend())) as compiled:
        assert_means(compiled, graph, [{"x": x}])
        arrays = [x, *compiled(x=x).values()]
        assert not any(itertools.starmap(np.shares_memory, itertools.combinations(arrays, 2)))


def test_plans_are_cached_and_share_weights_and_the_arena():
    backend, w = FakeBackend(), ir.constant(np.eye(4))
    scheduler = schedule(backend)

    def build(rows):
        return lambda: ir.Graph({"y": ir.matmul(ir.input("x", (rows, 4)), w)})

    plans = {rows: scheduler.plan(rows, build(rows)) for rows in (1, 5000, 2)}
    assert scheduler.plan(1, pytest.fail) is plans[1]
    for rows, plan in plans.items():
        x = np.full((rows, 4), rows, np.float32)
        np.testing.assert_array_equal(scheduler.run(plan, {"x": x, "unused": x})["y"], x)
    assert [len(backend.called(name)) for name in ("compile", "upload", "allocate")] == [3, 1, 2]


def test_growing_a_pool_keeps_its_values_and_plans():
    backend = FakeBackend()
    scheduler = schedule(backend)
    scheduler.grow("pages", 1)
    plan = scheduler.plan(0, layer)

    def run(**inputs):
        scheduler.grow("pages", int(inputs["at"][-1]) // 3 + 1)
        return scheduler.run(plan, inputs)

    assert_means(run, layer(), layer_steps())
    assert len(backend.called("compile")) == 1
    page = 2 * 3 * 8 * 4
    assert backend.called("allocate")[1:] == [(pages * page,) for pages in (1, 1, 2, 2, 5, 5)]


def test_a_pool_cannot_outgrow_its_limit():
    scheduler = schedule(FakeBackend())
    scheduler.grow("pages", 7)
    with pytest.raises(InputError, match="pages<=6 cannot be 7"):
        scheduler.plan(0, layer)
    scheduler.grow("pages", 6)
    plan = scheduler.plan(0, layer)
    for extent in (7, -1):
        with pytest.raises(InputError, match=f"pages<=6 cannot be {extent}"):
            scheduler.grow("pages", extent)
    assert_means(lambda **inputs: scheduler.run(plan, inputs), layer(), layer_steps())


def test_a_closed_scheduler_opens_no_device_again():
    scheduler = schedule(FakeBackend())
    scheduler.close()
    with pytest.raises(BackendError, match="closed"):
        scheduler.plan(0, layer)


def test_a_state_has_one_type_in_all_plans():
    scheduler = schedule(FakeBackend())
    scheduler.plan(0, lambda: ir.Graph({"y": ir.state("s", [2]) + 1}))
    with pytest.raises(GraphError, match=r"State s is both f32\[2\] and f32\[3\]"):
        scheduler.plan(1, lambda: ir.Graph({"y": ir.state("s", [3]) + 1}))


def test_only_a_pure_matrix_may_be_repacked():
    tied, table, mixed = (ir.constant(np.eye(4), name) for name in ("tied", "table", "mixed"))
    at = ir.input("at", [4], ir.I32)
    y = ir.matmul(ir.matmul(ir.gather(tied, at) + ir.gather(table, at) + mixed, mixed), tied)
    backend = FakeBackend()
    schedule(backend).plan(0, lambda: ir.Graph({"y": y}))
    repacked = {weight.name: matrix for weight, matrix in backend.called("upload")}
    assert repacked == {"tied": True, "table": False, "mixed": False}


@pytest.mark.parametrize("answer", ["", False, True])
def test_an_answer_that_is_neither_none_nor_a_reason_is_an_error(answer):
    graph = ir.Graph({"y": ir.exp(ir.input("x", [4]))})
    with pytest.raises(BackendError, match=f"gave {answer!r} for exp"):
        schedule(FakeBackend(lambda node: answer)).outline(graph)
