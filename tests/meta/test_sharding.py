"""Graphs that no bundled model makes, against the reference interpreter."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest

from ferrule import InputError, ir
from ferrule_meta.cuts import Cut, Ledger
from ferrule_meta.sharding import shard
from tests.conformance.interpreted import Interpreted
from tests.meta.groups import compiled, scheduler
from tests.plugin.fakes import install, metered_host

TOKENS = ir.Dim("tokens", 4)


def matrix(rng, *shape, name=""):
    return ir.constant(rng.normal(0, shape[-1] ** -0.5, shape), name)


def assert_as_reference(graph, *shares, runs=1):
    rng, states = np.random.default_rng(0), {}
    with compiled(graph, *shares) as run:
        for _ in range(runs):
            inputs = {
                name: rng.normal(size=x.type.resolve({"tokens": 3}))
                for name, x in graph.inputs.items()
            }
            actual = run(**inputs)
            for name, expected in ir.evaluate(graph, inputs, states).items():
                np.testing.assert_allclose(actual[name], expected, 0, 1e-4 * abs(expected).max())


def exchanged(graph, members=2):
    """The shapes of what the first member receives."""
    first = shard(graph, Ledger([1] * members)).shards[0]
    return [first.graph.inputs[name].type.bounds[1:] for name in first.sources]


def random_graph(rng):
    """Values of 12 or 24 columns, most of them made from a split or a partial one."""
    values, updates = [ir.input("x", [TOKENS, 12])], []

    def pick(width=None):
        fitting = [x for x in values if width in (None, x.width)]
        return fitting[-1] if rng.random() < 0.6 else fitting[rng.integers(len(fitting))]

    def stored(x):
        pool = ir.state(f"pool{len(updates)}", [2, x.width])
        earlier = ir.gather(pool, ir.constant([0])) if rng.random() < 0.3 else 0
        row = ir.reduce_sum(x, axis=0)
        updates.append(ir.scatter(pool, ir.constant([0]), row + earlier))
        axis = int(rng.integers(2))
        return x + ir.reduce_sum(ir.gather(updates[-1], ir.constant([0]), axis=axis), axis=0)

    def folded(x):
        count = int(rng.choice([2, 3, 4, 6]))
        heads = x.reshape(TOKENS, count, x.width // count)
        normed = ir.rms_norm(heads, matrix(rng, heads.width), eps=0.1)
        turned = ir.transpose(heads, axes=(0, 2, 1))
        return (normed if rng.random() < 0.5 else turned).reshape(TOKENS, x.width)

    makers = [
        *[lambda x: ir.matmul(x, matrix(rng, int(rng.choice([12, 24])), x.width))] * 4,
        *[lambda x: x + pick(x.width)] * 2,
        lambda x: ir.glu(x, pick(x.width)),
        lambda x: x + matrix(rng, x.width),
        lambda x: ir.sin(x) * ir.reduce_sum(pick()),
        lambda x: x - ir.reduce_max(x),
        lambda x: ir.rms_norm(x, matrix(rng, x.width), eps=0.1),
        lambda x: ir.narrow(x, start=x.width - 12, stop=x.width),
        lambda x: ir.concat(pick(12), pick(12)),
        lambda x: ir.gather(x, ir.constant(rng.integers(0, x.width, 12)), axis=1),
        folded,
        stored,
    ]
    for _ in range(12):
        values.append(makers[rng.integers(len(makers))](pick()))
    return ir.Graph({"y": values[-1], "z": values[rng.integers(1, len(values))]}, updates)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    shares = [1, *rng.integers(0, 4, rng.integers(1, 4)).tolist()]
    assert_as_reference(random_graph(rng), *rng.permutation(shares).tolist(), runs=2)


@pytest.mark.parametrize("bias", ["none", "after", "before"])
def test_fused_weights_are_cut_by_segment(bias):
    rng, x = np.random.default_rng(0), ir.input("x", [TOKENS, 8])
    both = ir.matmul(x, matrix(rng, 24, 8, name="gate_up"))
    both = {"none": both, "after": both + matrix(rng, 24), "before": matrix(rng, 24) + both}[bias]
    hidden = ir.glu(ir.narrow(both, start=0, stop=12), ir.narrow(both, start=12, stop=24))
    graph = ir.Graph({"y": ir.sin(x + ir.matmul(hidden, matrix(rng, 8, 12)))})
    assert exchanged(graph) == [(8,)]
    assert_as_reference(graph, 2, 1, 1)


def experts(rng, router, fused=False):
    """Four of them, with a scale and a bias on each product."""
    x = ir.input("x", [TOKENS, 8])
    logits = ir.matmul(x, router) * 2
    ids, weights = ir.route.apply([logits, ir.constant([0.1] * 4)], {"k": 3, "scoring": "sigmoid"})

    def project(rows):
        scales = ir.gather(matrix(rng, 4), ids).reshape(TOKENS, 3, 1)
        product = ir.expert_matmul(x, ids, matrix(rng, 4, rows, 8))
        return product * scales + ir.gather(matrix(rng, 4, rows), ids)

    both = project(24)
    halves = [ir.narrow(both, start=at, stop=at + 12) if fused else project(12) for at in (0, 12)]
    y = ir.expert_sum(ir.glu(*halves), ids, weights, matrix(rng, 4, 8, 12))
    return ir.Graph({"y": ir.sin(x + y)})


@pytest.mark.parametrize("fused", [False, True])
def test_experts_with_scales_and_biases_need_one_exchange(fused):
    rng = np.random.default_rng(0)
    graph = experts(rng, matrix(rng, 4, 8), fused)
    assert exchanged(graph) == [(8,)]
    assert_as_reference(graph, 2, 1, 1)


def test_unlike_members_take_the_same_experts_at_a_tie(monkeypatch):
    def rounded_otherwise(call, logits, bias):
        return call(logits + np.float32([0, 0, 0, 1e-5]), bias)

    install(monkeypatch, Interpreted({"route": rounded_otherwise}), metered_host(), meta=True)
    rng = np.random.default_rng(0)
    graph, x = experts(rng, ir.constant(np.full((4, 8), 0.1))), rng.normal(size=(4, 8))
    with compiled(graph, 1, 1, devices=["host", "interpreted"]) as run:
        np.testing.assert_allclose(run(x=x)["y"], ir.evaluate(graph, {"x": x})["y"], atol=1e-5)


def test_parts_that_are_ready_together_share_a_pause():
    rng, x = np.random.default_rng(0), ir.input("x", [TOKENS, 8])
    a, b = (ir.matmul(x, matrix(rng, 6, 8)) for _ in range(2))
    later = ir.matmul(ir.reduce_max(a) * ir.reduce_max(b) * x, matrix(rng, 6, 8))
    graph = ir.Graph({"y": ir.reduce_max(later)})
    first = shard(graph, Ledger([1, 1])).shards[0]
    assert [name in first.late for name in first.sources] == [True, False, True]
    assert_as_reference(graph, 1, 1, 1)


def test_a_state_that_is_read_first_still_follows_its_heads():
    rng, x, row = np.random.default_rng(0), ir.input("x", [TOKENS, 8]), ir.constant([0])
    pool = ir.state("pool", [2, 12])
    old, new = ir.gather(pool, row), ir.matmul(x, matrix(rng, 12, 8))
    y = ir.sin(ir.matmul(old * new + new, matrix(rng, 8, 12)))
    graph = ir.Graph({"y": y}, [ir.scatter(pool, row, old + ir.reduce_sum(new, axis=0))])
    assert exchanged(graph) == [(8,)]
    assert shard(graph, Ledger([1, 2])).layouts["pool"].widths == [16, 32]
    assert_as_reference(graph, 1, 2, runs=3)


def test_a_state_moves_between_plans_that_cut_it_otherwise():
    rng, x, row = np.random.default_rng(0), ir.input("x", [1, 8]), ir.constant([1])
    pool, w = ir.state("pool", [2, 12]), matrix(rng, 12, 8)
    write = ir.Graph({}, [ir.scatter(pool, row, ir.matmul(x, w))])
    read = ir.Graph({"y": ir.cast(pool, dtype=ir.F32)})
    with contextlib.closing(scheduler(1, 2)) as group:
        for given in rng.standard_normal((2, 1, 8), np.float32):
            group.run(group.plan("write", lambda: write), {"x": given})
            stored = group.run(group.plan("read", lambda: read), {})["y"]
            np.testing.assert_allclose(stored[1:], given @ w.origin.values().T, atol=1e-5)


def test_parallel_branches_share_one_reduction():
    rng, x = np.random.default_rng(0), ir.input("x", [TOKENS, 8])
    a, b = (ir.matmul(ir.sin(ir.matmul(x, matrix(rng, n, 8))), matrix(rng, 8, n)) for n in (6, 10))
    graph = ir.Graph({"y": ir.sin(x + a + b)})
    assert exchanged(graph) == [(8,)]
    assert_as_reference(graph, 1, 1, 3)


def test_the_text_of_a_members_graph():
    rng, x = np.random.default_rng(0), ir.input("x", [8])
    hidden = ir.sin(ir.matmul(x, matrix(rng, 6, 8, name="up")))
    graph = ir.Graph({"y": ir.exp(x + ir.matmul(hidden, matrix(rng, 8, 6, name="down")))})
    first, second = (str(each.graph).splitlines() for each in shard(graph, Ledger([2, 1])).shards)
    assert first[2:] == [
        "%0 = matmul(%input x, @up:f32[4, 8]) : f32[4]",
        "%1 = sin(%0) : f32[4]",
        "%2 = matmul(%1, @down:f32[8, 4]) : f32[8]",
        "%3 = add(%2, %input x) : f32[8]",
        "%4 = add(%3, %received 0) : f32[8]",
        "%5 = exp(%4) : f32[8]",
        "output part 0 = %5",
    ]
    assert second[-2:] == ["%2 = matmul(%1, @down:f32[8, 2]) : f32[8]", "output part 0 = %2"]


@pytest.mark.parametrize("bad", [-1, 9, 2**31 - 1, -(2**31)])
def test_a_split_table_still_refuses_a_row_that_it_lacks(bad):
    table = np.arange(18.0).reshape(9, 2)
    table[0] = np.nan  # What the other members read in its place has no effect.
    graph = ir.Graph({"y": ir.gather(ir.constant(table), ir.input("at", [TOKENS], ir.I32)) * 1})
    with compiled(graph, 0, 1, 1, 1) as run:
        with pytest.raises(InputError, match="out of range"):
            run(at=[1, bad])
        np.testing.assert_array_equal(run(at=[8, 3, 2, 5])["y"], table[[8, 3, 2, 5]])


def cut_of(units, name):
    cut = Cut()
    cut.divide(units)
    cut.stored[name] = 1000
    return cut


@pytest.mark.parametrize("units", [1, 3, 7, 96, 1536, 11008])
@pytest.mark.parametrize("shares", [(1, 1), (0.1, 0.7, 0.2), (0, 1, 3, 3)])
def test_cuts_stay_near_their_shares_and_even_out(units, shares):
    ledger, wanted = Ledger(shares), np.divide(shares, sum(shares))
    dealt = [ledger.bounds(cut_of(units, layer)) for layer in range(40)]
    assert all((b[0], b[-1]) == (0, 1) and all(at * units % 1 == 0 for at in b) for b in dealt)
    parts = np.diff(np.array(dealt, float))
    assert (abs(parts - wanted) < max(1 / units, 1 / 64)).all()
    assert (abs(parts.mean(0) - wanted) <= 1 / 40).all()
    assert not parts[:, wanted == 0].any()
    assert [ledger.bounds(cut_of(units, layer)) for layer in range(40)] == dealt


def test_an_earlier_cut_that_would_part_a_block_is_not_kept():
    ledger = Ledger([1, 2])
    assert ledger.bounds(cut_of(3, "w"))[1] == Fraction(1, 3)
    assert ledger.bounds(cut_of(4, "w"))[1] == Fraction(1, 4)
