import time

import numpy as np
import pytest

from ferrule import ir
from ferrule.errors import GraphError, InputError

T = ir.Dim("t", 4)
X, N = ir.input("x", (T, 8)), ir.input("n", [T], ir.I32)
POOL, ONE = ir.state("pool", (6, 8)), ir.constant(1)
HEADS, CACHE = ir.input("heads", (T, 3, 8)), ir.state("cache", (2, 2, 4, 8))
HALF = ir.input("half", (T, 2))


def zeros(*shape):
    return ir.constant(np.zeros(shape))


def test_text_form():
    y = ir.matmul(X, ir.constant(np.eye(8), "w")) * 2
    (z,) = ir.loop(lambda _, y: [ir.exp(y)], ONE, y, limit=3)
    assert str(ir.Graph({"z": z}, [ir.scatter(POOL, N, y)])).splitlines() == [
        "%x = input : f32[t<=4, 8]",
        "%n = input : i32[t<=4]",
        "%pool = state : f32[6, 8]",
        "%0 = matmul(%x, @w:f32[8, 8]) : f32[t<=4, 8]",
        "%1 = mul(%0, 2.0) : f32[t<=4, 8]",
        "%2 = scan(1, %1, limit=3) : f32[t<=4, 8]",
        "  %arg1 = input : f32[t<=4, 8]",
        "  %3 = exp(%arg1) : f32[t<=4, 8]",
        "  output next1 = %3",
        "%4 = scatter(%pool, %n, %1) : f32[6, 8]",
        "update %4",
        "output z = %2",
    ]


ERRORS = {
    "outputs by name": lambda: ir.Graph(X + 1),
    "tensors, not ndarray": lambda: ir.Graph({"y": np.ones(2)}),
    "list of lengths": lambda: ir.input("x", 3),
    "real numbers": lambda: ir.constant("a"),
    "cannot take ndarray": lambda: np.ones(8) + X,
    "eps must be a number": lambda: ir.rms_norm(X, zeros(8), eps="a"),
    r"add\(f32\[t<=4, 8\], .*do not broadcast": lambda: X + zeros(7),
    "types differ": lambda: X + N,
    "must be tensors": lambda: ir.add(X, np.zeros(8)),
    "needs f32": lambda: ir.exp(N),
    "cast it to f32": lambda: ir.state("s", [2], ir.F16) * 2,
    "cannot cast": lambda: ir.cast(X, dtype=ir.F16),
    "condition must be i32": lambda: ir.where(X, X, X),
    "no axis 2": lambda: ir.reduce_sum(X, axis=2),
    "last axes differ": lambda: ir.matmul(X, zeros(8, 7)),
    "batch axes differ": lambda: ir.matmul(HEADS, zeros(4, 2, 8)),
    "axis must be an integer": lambda: ir.reduce_sum(X, axis=1.0),
    "axes must be integers": lambda: ir.transpose(X, axes=(0, 1.0)),
    "ends must be integers": lambda: ir.narrow(X, start=None, stop=2),
    "offset must be an integer": lambda: ir.rope(HEADS, HALF, HALF, adjacent=True, offset=0.5),
    "power of two": lambda: ir.hadamard(X, size=4.0),
    "limit must be 0 to": lambda: ir.loop(lambda _, x: [x + 1], ONE, X, limit=2**31),
    "k=2.0": lambda: ir.top_k(X, k=2.0),
    "k=9": lambda: ir.top_k(X, k=9),
    "another size": lambda: X.reshape(T, 7),
    "does not keep the run-time length": lambda: X.reshape(32),
    "keeps its shape": lambda: POOL.reshape(48),
    "no permutation": lambda: ir.transpose(X, axes=(0, 0)),
    "only the first axis": lambda: ir.transpose(X, axes=(1, 0)),
    "3:9 is out of range": lambda: ir.narrow(X, start=3, stop=9),
    "needs a fixed length": lambda: ir.concat(X, X, axis=0),
    "other axes differ": lambda: ir.concat(X, zeros(4, 8)),
    "indices must be i32": lambda: ir.gather(POOL, X),
    "whole rows": lambda: ir.gather(ir.state("s", (2, 32), ir.Q8_0), ONE, axis=1),
    "must be a state": lambda: ir.scatter(zeros(6, 8), N, X),
    "one row for each index": lambda: ir.scatter(POOL, ONE, X),
    "while it is updated": lambda: ir.scatter(POOL, ir.constant(range(6)), POOL),
    "as long as a row": lambda: ir.rms_norm(X, zeros(7), eps=0),
    "pairs do not fit": lambda: ir.rope(HEADS, X, X, adjacent=True),
    "do not match the pool": lambda: ir.cache_write(CACHE, HEADS, N),
    "at most 512": lambda: ir.cache_write(ir.state("s", (1, 3, 1, 513)), HEADS, N),
    "do not divide": lambda: ir.attention(HEADS, N, N, N, N.reshape(T, 1), CACHE, CACHE, scale=1),
    "must be one i32": lambda: ir.loop(lambda _, x: [x + 1], N, X, limit=1),
    "types of the values": lambda: ir.loop(lambda i, _: [i + 1], ONE, X, limit=1),
    "only its parameters": lambda: ir.loop(lambda _, x: [x + X], ONE, X, limit=1),
    "only primitives": lambda: ir.loop(lambda _, x: [ir.glu(x, x)], ONE, X, limit=1),
    "must compute each": lambda: ir.loop(lambda _, x: [x.reshape(T, 8)], ONE, X, limit=1),
    "positive integer": lambda: ir.input("a", (0, 2)),
    "more than 6 axes": lambda: ir.input("a", [1] * 7),
    "no multiple of 32": lambda: ir.state("s", (2, 33), ir.Q8_0),
    "must be ir.F32 or ir.I32": lambda: ir.input("a", [2], ir.F16),
    "do not fit in 32 bits": lambda: ir.constant([2**31]),
    "needs 8 bytes but has 4": lambda: ir.Weight("w", ir.F32, (2,), np.zeros(4, np.uint8)),
    "is a state or a constant": lambda: ir.Graph({"y": POOL}),
    "are named x": lambda: ir.Graph({"y": X + ir.input("x", [8])}),
    "share a name": lambda: ir.Graph({"x": X, "y": ir.input("y", [ir.Dim("t", 5)])}).dims,
}


@pytest.mark.parametrize("message", ERRORS)
def test_a_broken_rule_is_named(message):
    with pytest.raises(GraphError, match=message):
        ERRORS[message]()


@pytest.mark.parametrize("use", [lambda: ir.gather(POOL, N), lambda: ir.scatter(POOL, N, X)])
def test_use_after_update_is_refused(use):
    updated = ir.scatter(POOL, N, X)
    with pytest.raises(GraphError, match="earlier update consumed"):
        ir.Graph({"y": use() + 1}, [updated])


def test_a_read_before_an_update_sees_the_old_value():
    old = ir.gather(POOL, N)
    graph = ir.Graph({"old": old}, [ir.scatter(POOL, N, old + X)])
    states = {}
    runs = [ir.evaluate(graph, {"x": np.ones((1, 8)), "n": [2]}, states) for _ in range(3)]
    assert [run["old"][0, 0] for run in runs] == [0, 1, 2]
    assert states["pool"][:, 0].tolist() == [0, 0, 3, 0, 0, 0]


def test_evaluate_names_a_missing_input():
    with pytest.raises(InputError, match="missing: n"):
        ir.evaluate(ir.Graph({"y": X, "z": N}), {"x": np.ones((1, 8))})


def test_evaluate_takes_no_memory_for_the_limit_of_a_state_that_it_is_given():
    pool = ir.state("pool", (ir.Dim("rows", 1 << 50), 8))
    found = ir.evaluate(ir.Graph({"y": pool + 1}), {}, {"pool": np.ones((1, 8), np.float32)})
    assert found["y"].tolist() == [[2] * 8]


def test_a_long_chain_of_updates_is_built_in_linear_time():
    pool, start = POOL, time.process_time()
    for _ in range(20_000):
        pool = ir.scatter(pool, N, X)
    assert pool.pool is POOL.pool
    assert time.process_time() - start < 5  # A walk back from each update is 200 million steps.
