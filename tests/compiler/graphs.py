"""Whole graphs for passes and schedulers to work on: a transformer layer, and random ones."""

import numpy as np

from ferrule import ir
from tests.ir.weights import normal

TOKENS, PAGES = ir.Dim("tokens", 8), ir.Dim("pages", 6)


def layer(dtype=ir.F32):
    """Attention and a feed-forward, with every pattern that is fused, and a choice of rows."""
    rng = np.random.default_rng(0)

    def project(x, rows):
        data = dtype.encode(normal(rng, rows, x.width) / 6)
        return ir.matmul(x, ir.constant(ir.Weight("w", dtype, (rows, x.width), data)))

    def norm(x):
        return ir.rms_norm(x, ir.constant(normal(rng, 32)), eps=1e-5)

    x, at = ir.input("x", (TOKENS, 32)), ir.input("at", [TOKENS], ir.I32)
    angles = ir.cast(at, dtype=ir.F32).reshape(TOKENS, 1) * ir.constant([1, 0.3, 0.1, 0.03])
    cos, sin, normed = ir.cos(angles), ir.sin(angles), norm(x)
    q, k, v = (project(normed, 8 * heads).reshape(TOKENS, heads, 8) for heads in (4, 2, 2))
    q, k = (ir.rope(heads, cos, sin, adjacent=False) for heads in (q, k))
    keys = ir.cache_write(ir.state("keys", (PAGES, 2, 3, 8)), k, at)
    values = ir.cache_write(ir.state("values", (PAGES, 2, 3, 8)), v, at)
    table = ir.constant([range(PAGES.limit)])
    mixed = ir.attention(q, at * 0, at, at + 1, table, keys, values, scale=0.3)
    x = x + project(mixed.reshape(TOKENS, 32), 32)
    normed = norm(x)
    x = x + project(ir.swiglu(project(normed, 64), project(normed, 64)), 32)
    rows = ir.input("rows", [ir.Dim("wanted", 2)], ir.I32)
    return ir.Graph({"y": ir.gather(x, rows)}, [keys, values])


def layer_steps():
    """Prefill in two chunks, the first with no row wanted, and then decode."""
    rng = np.random.default_rng(1)
    for start, stop, rows in ((0, 5, []), (5, 13, [7, 2]), (13, 14, [0])):
        at = np.arange(start, stop, dtype=np.int32)
        yield {"x": normal(rng, len(at), 32), "at": at, "rows": np.array(rows, np.int32)}


def random_graph(seed):
    """Values stay bounded, so that rounding does not grow. Some are never used, and some often."""
    rng = np.random.default_rng(seed)
    at = ir.input("at", [TOKENS], ir.I32)
    pools = [ir.state(name, (10, 24)) for name in ("first", "second")]
    values = [ir.input(name, (TOKENS, 24)) for name in ("x", "y")]
    gain, w = ir.constant(normal(rng, 24)), ir.constant(normal(rng, 24, 24) / 8)

    def step(index, a, b, fixed, w):
        wide = ir.concat(a, ir.matmul(b, w), fixed).reshape(TOKENS, 3, 24)
        total = ir.sin(ir.reduce_sum(wide, axis=1) / 3 + ir.cast(index, dtype=ir.F32))
        return total.reshape(TOKENS, 24), ir.cos(a)

    def update(a):
        which = rng.integers(2)
        old = ir.gather(pools[which], at)
        pools[which] = ir.scatter(pools[which], at, a)
        return [old, ir.gather(pools[which], at)]

    moves = [
        lambda a, b: [ir.sin(a * b)],
        lambda a, b: [a.reshape(TOKENS, 4, 6).reshape(TOKENS, 24)],
        lambda a, b: [ir.narrow(ir.concat(a, b, a), start=12, stop=36)],
        lambda a, b: [ir.cos(a + ir.matmul(b, w))],
        lambda a, b: [ir.sin(ir.matmul(ir.rms_norm(a, gain, eps=0.5), w)), ir.cos(b)],
        lambda a, b: [ir.cos(a - ir.reduce_max(b))],
        lambda a, b: ir.loop(step, ir.constant(rng.integers(4)), a, b, a, w, limit=3),
        lambda a, b: update(a),
    ]
    for _ in range(25):
        a, b = (values[i] for i in rng.integers(len(values), size=2))
        values.extend(moves[rng.integers(len(moves))](a, b))
    chosen = [*rng.integers(len(values), size=4), -1]
    return ir.Graph({f"out{n}": values[i] for n, i in enumerate(chosen)}, pools)


def random_steps(seed):
    rng = np.random.default_rng(seed)
    for length in (8, 0, 3, 8):
        at = rng.permutation(10)[:length].astype(np.int32)
        yield {"x": normal(rng, length, 24), "y": normal(rng, length, 24), "at": at}


def interpreted(graph):
    """The graph as a function that keeps its states, as a compiled one does."""
    states = {}
    return lambda **inputs: ir.evaluate(graph, inputs, states)


def assert_means(function, graph, steps):
    reference = interpreted(graph)
    for inputs in steps:
        actual, expected = function(**inputs), reference(**inputs)
        assert list(actual) == list(expected)
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], 2e-5, 2e-5, strict=True)
