"""Small uses of every op, each with its result worked out in NumPy apart from the IR."""

import zlib
from dataclasses import dataclass

import numpy as np

from ferrule import ir
from ferrule.conformance.draws import normal
from ferrule.ir.ops import fused

LIMIT = 9
LENGTHS = (0, 1, 5, LIMIT)
TOKENS = ir.Dim("tokens", LIMIT)


@dataclass(frozen=True)
class Case:
    graph: ir.Graph
    inputs: dict
    expected: dict

    def check(self, outputs):
        assert outputs.keys() == self.expected.keys()
        for name, expected in self.expected.items():
            actual = outputs[name]
            assert actual.shape == expected.shape
            if self.graph.outputs[name].dtype is ir.I32:
                assert actual.dtype == np.int32
                np.testing.assert_array_equal(actual, expected)
            else:
                assert actual.dtype == np.float32
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


class Maker:
    """Gives (tensor, array) pairs. `TOKENS` stands for the case's run-time length."""

    def __init__(self, seed, length):
        self.rng = np.random.default_rng(seed)
        self.length = length
        self.inputs = {}

    def given(self, shape, array):
        name = f"in{len(self.inputs)}"
        integral = array.dtype.kind == "i"
        self.inputs[name] = np.asarray(array, np.int32 if integral else np.float32)
        return ir.input(name, shape, ir.I32 if integral else ir.F32), self.inputs[name]

    def floats(self, *shape):
        return self.given(shape, normal(self.rng, *self._resolve(shape)))

    def ints(self, *shape, low=-5, high=6):
        return self.given(shape, self.rng.integers(low, high, self._resolve(shape)))

    def constant(self, *shape):
        array = normal(self.rng, *shape)
        return ir.constant(array), array

    def distinct(self, below):
        return self.given([TOKENS], self.rng.permutation(below)[: self.length])

    def _resolve(self, shape):
        return tuple(self.length if size == TOKENS else size for size in shape)


CASES = {}


def case(function):
    """Registers a generator of (tensor, expected array) pairs."""
    CASES[function.__name__] = function
    return function


def make_case(name, length):
    maker = Maker(zlib.crc32(name.encode()), length)
    with np.errstate(all="ignore"):
        pairs = dict(enumerate(CASES[name](maker)))
    graph = ir.Graph({f"out{i}": tensor for i, (tensor, _) in pairs.items()})
    return Case(graph, maker.inputs, {f"out{i}": np.asarray(x) for i, (_, x) in pairs.items()})


@case
def unary(make):
    special = make.given([6], np.array([0, -0.0, np.inf, -np.inf, np.nan, 200]))
    for x, a in (make.floats(TOKENS, 19), make.floats(TOKENS), make.floats(), special):
        for name in ("exp", "log", "sqrt", "sin", "cos"):
            yield getattr(ir, name)(x), getattr(np, name)(a)


@case
def broadcasting(make):
    for left, right in [
        ((TOKENS, 3, 17), (TOKENS, 3, 17)),
        ((TOKENS, 1, 5), (4, 1)),
        ((), (TOKENS,)),
        ((2, 1, 3, 1, 2, 1), (3, 1, 2, 1, 4)),
        ((TOKENS, 1), (3001,)),
    ]:
        for draw in (make.floats, make.ints):
            (x, a), (y, b) = draw(*left), draw(*right)
            yield from ((x + y, a + b), (x - y, a - b), (x * y, a * b))
            yield x / y, a / b if draw == make.floats else np.where(b, np.floor(a / b), 0)
            yield ir.maximum(x, y), np.where(a > b, a, b)
            yield ir.where(ir.less(x, y), x, y), np.minimum(a, b)


@case
def scalars(make):
    x, a = make.floats(TOKENS, 2)
    yield from ((2 - x, 2 - a), (2 / x, 2 / a), (-x, -a), (np.float32(3) * x + 1, 3 * a + 1))


@case
def extremes(make):
    (x, _), (y, _) = (make.given([2], np.array(pair)) for pair in ([np.nan, 1], [1, np.nan]))
    yield from ((ir.maximum(x, y), [np.nan] * 2), (ir.less(x, y), [0, 0]))
    yield from ((ir.reduce_max(x), [np.nan]), (ir.reduce_max(y), [np.nan]))
    yield from ((ir.top_k(x, k=2), [1, 0]), (ir.top_k(y, k=2), [0, 1]))
    n, _ = make.given([2], np.array([2**31 - 1, -(2**31)]))
    yield from ((n + 1, [-(2**31), 1 - 2**31]), (n / -1, [1 - 2**31, -(2**31)]))


@case
def reductions(make):
    for draw, lowest in ((make.floats, -np.inf), (make.ints, -(2**31))):
        x, a = draw(TOKENS, 3, 13)
        for axis in (0, 1, -1):
            yield ir.reduce_sum(x, axis=axis), a.sum(axis, keepdims=True)
            yield ir.reduce_max(x, axis=axis), a.max(axis, keepdims=True, initial=lowest)


@case
def casts(make):
    (x, a), (n, b) = make.floats(TOKENS, 7), make.ints(TOKENS)
    yield ir.cast(x * 10, dtype=ir.I32), np.trunc(a * 10)
    yield from ((ir.cast(n, dtype=ir.F32), b), (ir.cast(x, dtype=ir.F32), a))


@case
def products(make):
    for shape in ((TOKENS, 7), (7,), (TOKENS, 2, 7)):
        for (x, a), (w, b) in (
            (make.floats(*shape), v(33, 7)) for v in (make.floats, make.constant)
        ):
            yield ir.matmul(x, w), np.einsum("...k,nk->...n", a, b)
    (x, a), (w, b) = make.floats(TOKENS, 2, 3, 5), make.floats(TOKENS, 2, 4, 5)
    yield ir.matmul(x, w), np.einsum("thmk,thnk->thmn", a, b)
    (x, a), (w, b) = make.floats(5), make.floats(TOKENS, 5)
    yield ir.matmul(x, w), b @ a


@case
def top_k_with_ties(make):
    n, a = make.ints(TOKENS, 23)
    order = np.array([sorted(range(23), key=lambda i, row=row: (-row[i], i)) for row in a])
    for k in (1, 4, 23):
        yield ir.top_k(ir.cast(n, dtype=ir.F32), k=k), order.reshape(-1, 23)[:, :k]


@case
def movement(make):
    for draw in (make.floats, make.ints):
        (x, a), (y, b), (z, c) = draw(TOKENS, 4, 6), draw(TOKENS, 1, 6), draw(2, 3, 4, 5)
        yield x.reshape(TOKENS, 2, 12), a.reshape(len(a), 2, 12)
        yield ir.transpose(x, axes=(0, 2, 1)), a.swapaxes(1, 2)
        yield ir.transpose(z, axes=(2, 0, 3, 1)), np.einsum("abcd->cadb", c)
        yield ir.narrow(x, start=1, stop=3, axis=1), a[:, 1:3]
        yield ir.narrow(x, start=5, stop=6), a[..., 5:]
        yield ir.narrow(z, start=1, stop=2, axis=0), c[1:]
        yield ir.concat(y, x, y, axis=-2), np.hstack([b, a, b])
        yield ir.concat(z, z, axis=0), np.vstack([c, c])
    w, a = make.constant(4, 6)
    yield w.reshape(3, 8), a.reshape(3, 8)


@case
def gathers(make):
    (i, at), (one, index) = make.ints(TOKENS, 2, low=0, high=3), make.ints(low=0, high=3)
    fixed, some = make.ints(4, low=0, high=3)
    for table, a in (make.floats(3, 4, 5), make.ints(3, 4, 5), make.constant(3, 4, 5)):
        yield ir.gather(table, i), a[at]
        yield ir.gather(table, one, axis=1), a[:, index]
        yield ir.gather(table, fixed, axis=-1), a[..., some]


@case
def scatters(make):
    for dtype, stored in ((ir.F32, np.float32), (ir.F16, np.float16)):
        (i, at), (x, a) = make.distinct(12), make.floats(TOKENS, 5)
        expected = np.zeros((12, 5), stored)
        expected[at] = a
        pool = ir.scatter(ir.state(dtype.name, (3, 4, 5), dtype), i, x)
        yield ir.cast(pool, dtype=ir.F32), expected.reshape(3, 4, 5)


@case
def loops(make):
    def fibonacci(index, a, b, step):
        return b * 1, a + b + step * ir.cast(index, dtype=ir.F32)

    for count in (-1, 0, 3, 100):
        (x, a), (y, b), (z, c) = make.floats(TOKENS, 3), make.floats(TOKENS, 3), make.constant(3)
        for index in range(min(count, 4)):
            a, b = b, a + b + c * index
        results = ir.loop(fibonacci, make.given([], np.array(count))[0], x, y, z, limit=4)
        yield from zip(results, (a, b), strict=True)


@case
def nested_loops_over_a_constant(make):
    def outer(index, x, step):
        return ir.loop(lambda _, x, step: [x + step.reshape(1, 3)], index, x, step, limit=9)

    (x, a), (step, b) = make.floats(TOKENS, 3), make.constant(3)
    yield ir.loop(outer, ir.constant(4), x, step, limit=9)[0], a + (0 + 1 + 2 + 3) * b


@case
def loop_that_shares_constants_with_its_graph(make):
    (x, a), (w, b), (c, d) = make.floats(TOKENS, 3), make.constant(3, 3), make.constant(3)
    doubled = c * 2
    before = ir.exp(x) + ir.sin(x) * doubled
    (result,) = ir.loop(lambda _, x: [ir.matmul(x, w) + doubled], ir.constant(1), before, limit=1)
    yield result + doubled, (np.exp(a) + np.sin(a) * 2 * d) @ b.T + 4 * d
    yield w + 1, b + 1


def _normed(a, gain):
    return a / np.sqrt((a.astype(float) ** 2).mean(-1, keepdims=True) + 0.01) * gain


def _gated(gate, up):
    return gate * (1 + np.tanh(gate.astype(float) / 2)) / 2 * up


@case
def norms_and_gates(make):
    for width in (1, 7, 16, 67):
        (x, a), (y, b) = make.floats(TOKENS, 2, width), make.floats(TOKENS, 2, width)
        gain, g = make.constant(width)
        yield ir.rms_norm(x, gain, eps=0.01), _normed(a, g)
        yield ir.rms_norm(x * 0, gain, eps=0.01), 0 * a
        yield from ((ir.glu(x, y), _gated(a, b)), (ir.glu(x * 200, y), _gated(a * 200, b)))


@case
def fused_products(make):
    (x, a), (gain, g), (r, residual) = make.floats(TOKENS, 7), make.constant(7), make.floats(3, 35)
    (v, b), (w, c), (y, d) = make.constant(35, 7), make.constant(35, 7), make.floats(3, 7)
    first, second = _normed(a, g) @ b.T, _normed(a, g) @ c.T
    outputs = fused.norm_matmul.apply((x, gain, v, w), {"eps": 0.01})
    yield from zip(outputs, (first, second), strict=True)
    yield fused.norm_glu(x, gain, v, w, eps=0.01), _gated(first, second)
    yield fused.matmul_add(y, r, w), residual + d @ c.T


def _rotated(a, cos, sin, adjacent, offset):
    result, pairs = a.copy(), cos.shape[1]
    for pair in range(pairs):
        i = offset + (2 * pair if adjacent else pair)
        j = i + (1 if adjacent else pairs)
        c, s = cos[:, pair, None], sin[:, pair, None]
        result[..., i], result[..., j] = (
            a[..., i] * c - a[..., j] * s,
            a[..., i] * s + a[..., j] * c,
        )
    return result


@case
def rotations_and_cache_writes(make):
    def holding(heads):
        pool = np.zeros((4, 2, 3, heads.shape[-1]))
        for slot, token in zip(at, heads, strict=True):
            pool[slot // 3, :, slot % 3] = token
        return pool

    slots, at = make.distinct(12)
    for width, pairs, offset in ((2, 1, 0), (64, 32, 0), (21, 5, 0), (21, 5, 3), (21, 5, 11)):
        x, a = make.floats(TOKENS, 2, width)
        (cos, c), (sin, s) = make.floats(TOKENS, pairs), make.floats(TOKENS, pairs)
        pools = (ir.state(f"pool.{width}.{offset}.{i}", (4, 2, 3, width)) for i in range(3))
        yield ir.cast(ir.cache_write(next(pools), x, slots), dtype=ir.F32), holding(a)
        for adjacent in (False, True):
            expected = _rotated(a, c, s, adjacent, offset)
            yield ir.rope(x, cos, sin, adjacent=adjacent, offset=offset), expected
            pool = fused.rope_write(
                next(pools), x, slots, cos, sin, adjacent=adjacent, offset=offset
            )
            yield ir.cast(pool, dtype=ir.F32), holding(expected)


@case
def causal_attention(make):
    (q, a), (k, b), (v, c) = (make.floats(TOKENS, *shape) for shape in ((4, 6), (2, 6), (2, 5)))
    positions, at = make.given([TOKENS], np.arange(make.length))
    table, pages = make.given([1, 3], np.array([[2, 0, 1]]))
    slots, _ = make.given([TOKENS], pages[0, at // 4] * 4 + at % 4)
    keys = ir.cache_write(ir.state("keys", (3, 2, 4, 6)), k, slots)
    values = ir.cache_write(ir.state("values", (3, 2, 4, 5)), v, slots)
    for window in (0, 3):
        behind = at[:, None] - at
        weights = np.exp(np.einsum("thd,khd->htk", a, b.repeat(2, 1)) * 0.4)
        weights *= (behind >= 0) & (behind < (window or LIMIT))
        weights /= weights.sum(-1, keepdims=True)
        arguments = (q, positions * 0, positions, positions + 1, table, keys, values)
        yield (
            ir.attention(*arguments, scale=0.4, window=window),
            np.einsum("htk,khd->thd", weights, c.repeat(2, 1)),
        )
