"""A transformer layer for passes and schedulers to work on, and the check of what a graph means."""

import numpy as np

from ferrule import ir
from ferrule.conformance.draws import normal

TOKENS, PAGES = ir.Dim("tokens", 8), ir.Dim("pages", 6)


def layer(dtype=ir.F32):
    """Attention and a feed-forward, with every dense pattern to fuse, and a choice of rows."""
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
    x = x + project(ir.glu(project(normed, 64), project(normed, 64)), 32)
    rows = ir.input("rows", [ir.Dim("wanted", 2)], ir.I32)
    return ir.Graph({"y": ir.gather(x, rows)}, [keys, values])


def mixture(count=6, activation="silu"):
    """The same interface as `layer`, around a mixture of experts."""
    rng = np.random.default_rng(0)

    def weight(*shape):
        return ir.constant(normal(rng, *shape) / 6)

    x = ir.input("x", (TOKENS, 32))
    ids, weights = ir.route.apply([ir.matmul(x, weight(count, 32))], {"k": 4})
    gates, ups = (ir.expert_matmul(x, ids, weight(count, 8, 32)) for _ in range(2))
    hidden = ir.glu(gates, ups, activation=activation)
    x = x + ir.expert_sum(hidden, ids, weights, weight(count, 32, 8))
    return ir.Graph({"y": ir.gather(x, ir.input("rows", [ir.Dim("wanted", 2)], ir.I32))})


def layer_steps():
    """Prefill in two chunks, the first with no row wanted, and then decode."""
    rng = np.random.default_rng(1)
    for start, stop, rows in ((0, 5, []), (5, 13, [7, 2]), (13, 14, [0])):
        at = np.arange(start, stop, dtype=np.int32)
        yield {"x": normal(rng, len(at), 32), "at": at, "rows": np.array(rows, np.int32)}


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
