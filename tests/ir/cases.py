"""Small uses of every op, each with its result worked out in NumPy apart from the IR."""

import itertools
import math
import zlib
from dataclasses import dataclass

import numpy as np

from ferrule import ir
from ferrule.conformance.draws import layer_stack, normal
from ferrule.ir.ops import fused
from ferrule.ir.ops.delta_gradient import delta_rule_gradient
from ferrule.ir.ops.experts import expert_transposed
from ferrule.ir.ops.losses import cross_entropy
from ferrule.ir.ops.products import matmul_transposed, outer_sum
from ferrule.ir.ops.spans import span_attention, span_attention_gradient
from tests.ir.weights import gguf_values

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


def _sigmoid(a):
    return (1 + np.tanh(a.astype(float) / 2)) / 2


ACTIVATED = {
    "silu": _gated,
    "gelu": lambda g, up: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * up,
    "sigmoid": lambda g, up: _sigmoid(g) * up,
    "normal": lambda g, up: (1 + np.vectorize(math.erf, "d")(g / 2**0.5)) / 2 * up,
    "clamped": lambda g, up: _gated(1.702 * g.clip(max=7), up.clip(-7, 7) + 1) / 1.702,
}


@case
def activations(make):
    (x, a), (y, b) = make.floats(TOKENS, 2, 19), make.floats(TOKENS, 2, 19)
    for name, function in ACTIVATED.items():
        for size in (1, 5, 200):
            yield ir.glu(x * size, y * 5, activation=name), function(a * float(size), b * 5)


@case
def hadamard_turns(make):
    for size in (2, 8, 64):
        x, a = make.floats(TOKENS, 2, 3 * size)
        signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
        turned = ir.hadamard(x, size=size)
        yield turned, (a.reshape(-1, size) @ signs).reshape(a.shape) / size**0.5
        yield ir.hadamard(turned, size=size), a


@case
def concat_of_weights(make):
    weights = [layer_stack(make.rng, dtype, 2, 4, 32) for dtype in (ir.Q8_0, ir.Q4_0, ir.F16)]
    for axis in range(3):
        joined = ir.concat(*map(ir.constant, weights), axis=axis)
        yield joined, np.concatenate([*map(gguf_values, weights)], axis)


@case
def routing(make):
    for experts, k in ((1, 1), (7, 3), (288, 8)):
        (n, a), (bias, b) = make.ints(TOKENS, experts), make.constant(experts)
        logits = ir.cast(n, dtype=ir.F32)  # Whole numbers, so that there are ties.
        softmax = np.exp(a) / np.exp(a).sum(-1, keepdims=True)
        for scoring, scores in (("softmax", softmax), ("sigmoid", _sigmoid(a))):
            for biases, keys in (([], a), ([bias], scores + b)):
                ranked = [sorted(range(experts), key=lambda i, row=row: -row[i]) for row in keys]
                ids = np.array(ranked, int).reshape(-1, experts)[:, :k]
                chosen = scores[np.arange(len(a))[:, None], ids]
                shares = chosen / chosen.sum(-1, keepdims=True).clip(2**-14)
                for normalize, scale, weights in ((False, 1.0, chosen), (True, 2.5, shares * 2.5)):
                    attrs = {"k": k, "scoring": scoring, "normalize": normalize, "scale": scale}
                    results = ir.route.apply([logits, *biases], attrs)
                    yield from zip(results, (ids, weights), strict=True)


@case
def experts(make):
    (gate, g), (up, u), (down, d) = (make.constant(5, *shape) for shape in [(6, 4)] * 2 + [(4, 6)])
    for tokens, slots in itertools.product((TOKENS, 1), (1, 3)):  # One token decomposes otherwise.
        (ids, at), (x, a) = make.ints(tokens, slots, low=0, high=4), make.floats(tokens, 4)
        (weights, w), (hidden, h) = make.floats(tokens, slots), make.floats(tokens, slots, 6)
        gates, ups = (np.einsum("tc,tsrc->tsr", a, stack[at]) for stack in (g, u))
        yield ir.expert_matmul(x, ids, gate), gates
        yield fused.expert_glu(x, ids, gate, up, activation="gelu"), ACTIVATED["gelu"](gates, ups)
        yield ir.expert_sum(hidden, ids, weights, down), np.einsum("ts,tsc,tsrc->tr", w, h, d[at])


def _recurrence(make, op, state_shape, inputs, attrs, sequence):
    """Three runs: two tokens that start a sequence over a stale state, one that goes on from
    there to another slot, and the rest, of a sequence that is under way. `sequence(state, rows)`
    gives the last state and the results for a slice of the tokens."""
    runs = np.array([0, 0, 1, *[2] * LIMIT])[: make.length]
    count, dim = len(set(runs)), ir.Dim("runs", 3)
    positions = np.array([0, 1, 2, *range(5, 5 + LIMIT)])[: make.length]
    batch = [make.given([TOKENS], runs), make.given([TOKENS], positions)]
    batch += [make.given([dim], np.array(slots)[:count]) for slots in ([1, 1, 0], [1, 3, 0])]
    filling, before = make.floats(4, *state_shape)
    before[1] = np.nan
    rows = ir.constant(np.arange(before[..., 0].size).reshape(before.shape[:-1]))
    pool = ir.scatter(ir.state(op.name, before.shape), rows, filling)
    pool, y = op.apply([pool, *(tensor for tensor, _ in batch), *inputs], attrs)
    after, zeros = before.copy(), np.zeros(state_shape)
    ends = [(1, zeros, slice(2)), (3, zeros, slice(3)), (0, before[0], slice(3, None))]
    for target, start, tokens in ends[:count]:
        after[target] = sequence(start, tokens)[0]
    yield y, np.concatenate([sequence(start, tokens)[1] for _, start, tokens in ends[1:]])
    yield ir.cast(pool, dtype=ir.F32), after


@case
def convolution(make):
    (x, a), (w, b) = make.floats(TOKENS, 6), make.constant(6, 4)

    def sequence(state, tokens):
        padded = np.vstack([state, a[tokens]])
        mixed = sum(padded[tap : tap + len(padded) - 3] * b[:, tap] for tap in range(4))
        return padded[-3:], _gated(mixed, 1)

    yield from _recurrence(make, ir.causal_conv, (3, 6), [x, w], {}, sequence)


@case
def delta_rule(make):
    given = [make.floats(TOKENS, 2, *width) for width in ([5], [5], [3], [], [])]
    given += [make.given([2], np.array([-0.1, -3])), make.constant(2)]
    tensors, (q, k, v, alpha, beta, rate, bias) = zip(*given, strict=True)
    q, k = (_normed(x * 5**0.5, 5**-0.5) for x in (q, k))

    def sequence(state, tokens):
        """As a product of matrices: a decay, a Householder step, and the new pair."""
        state, y = state.astype(float), np.zeros(v.shape)
        for t, h in itertools.product(range(len(v))[tokens], range(2)):
            decay, strength = (1 + np.exp(alpha[t, h] + bias[h])) ** rate[h], _sigmoid(beta[t, h])
            erase = np.eye(5) - strength * np.outer(k[t, h], k[t, h])
            state[h] = decay * erase @ state[h] + strength * np.outer(k[t, h], v[t, h])
            y[t, h] = q[t, h] @ state[h] / 5**0.5
        return state, y[tokens]

    yield from _recurrence(make, ir.delta_net, (2, 5, 3), tensors, {"eps": 0.01}, sequence)


@case
def fused_products(make):
    (x, a), (gain, g), (r, residual) = make.floats(TOKENS, 7), make.constant(7), make.floats(3, 35)
    (v, b), (w, c), (y, d) = make.constant(35, 7), make.constant(35, 7), make.floats(3, 7)
    first, second = _normed(a, g) @ b.T, _normed(a, g) @ c.T
    outputs = fused.norm_matmul.apply((x, gain, v, w), {"eps": 0.01})
    yield from zip(outputs, (first, second), strict=True)
    yield fused.norm_glu(x, gain, v, w, eps=0.01), _gated(first, second)
    gelu = ACTIVATED["gelu"](first, second)
    yield fused.norm_glu(x, gain, v, w, eps=0.01, activation="gelu"), gelu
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
        total, mixed = (
            weights.sum(-1).T[..., None],
            np.einsum("htk,khd->thd", weights, c.repeat(2, 1)),
        )
        arguments = (q, positions * 0, positions, positions + 1, table, keys, values)
        yield ir.attention(*arguments, scale=0.4, window=window), mixed / total
        sinks, s = make.given([4], np.array([0.5, -np.inf, 3, -2]))
        yield (
            ir.sink_attention(*arguments, sinks, scale=0.4, window=window),
            mixed / (total + np.exp(s)[:, None]),
        )


@case
def transposed_products(make):
    (x, a), (w, b), (z, c) = (
        make.floats(TOKENS, 2, 6),
        make.constant(6, 4),
        make.floats(TOKENS, 2, 4),
    )
    yield matmul_transposed(x, w), np.einsum("tsn,nk->tsk", a, b)
    yield outer_sum(x, z), np.einsum("tsn,tsk->nk", a, c)
    (ids, at), (stack, s) = make.ints(TOKENS, 2, low=0, high=3), make.constant(3, 6, 4)
    yield expert_transposed(x, ids, stack), np.einsum("tsn,tsnk->tsk", a, s[at])
    shared, a = make.floats(TOKENS, 1, 6)
    yield expert_transposed(shared, ids, stack), np.einsum("tn,tsnk->tsk", a[:, 0], s[at])


@case
def losses(make):
    (logits, a), (targets, at) = make.floats(TOKENS, 11), make.ints(TOKENS, low=-1, high=13)
    slopes, loss = cross_entropy.apply([logits, targets], {})
    total, wanted = np.exp(a).sum(1), at[:, None] == np.arange(11)
    yield slopes, np.exp(a) / total[:, None] - wanted
    yield loss, np.log(total) - (a * wanted).sum(1)


def _slopes(function, arrays, dy):
    """The gradient of the sum of `function(*arrays) * dy`, exact by a complex step."""
    for which, array in enumerate(arrays):
        slopes = np.zeros(array.shape)
        for at in np.ndindex(array.shape):
            moved = [x.astype(complex) for x in arrays]
            moved[which][at] += 1e-30j
            slopes[at] = (function(*moved) * dy).sum().imag * 1e30
        yield slopes


@case
def attention_over_spans(make):
    def attend(q, k, v):
        weights = np.exp(np.einsum("thd,khd->thk", q, k.repeat(2, 1)) * 0.4) * seen[:, None]
        total = weights.sum(-1, keepdims=True) + sum(np.exp(s)[:, None] for _, s in sinks)
        return np.einsum("thk,khd->thd", weights / np.where(total, total, 1), v.repeat(2, 1))

    heads, arrays = zip(*(make.floats(TOKENS, *s) for s in ((4, 3), (2, 3), (2, 2))), strict=True)
    (rows, at), (dy, d) = make.given([TOKENS], np.arange(make.length)), make.floats(TOKENS, 4, 2)
    (firsts, first), (ends, end) = make.ints(TOKENS), make.ints(TOKENS, low=0, high=12)
    seen = (first[:, None] <= at) & (at < end[:, None])
    for sinks in ([], [make.given([4], np.array([0.5, -np.inf, 3, -2]))]):
        inputs = *heads, rows, firsts, ends, *(x for x, _ in sinks)
        yield span_attention(*inputs, scale=0.4), attend(*arrays)
        found = span_attention_gradient.apply([dy, *inputs], {"scale": 0.4})
        yield from zip(found, _slopes(attend, arrays, d), strict=True)


@case
def gradient_of_the_delta_rule(make):
    def recur(q, k, v, logs, strength):
        state, y = np.zeros((2, 3, 2), complex), np.zeros_like(v)
        for t, position in enumerate(at):
            state = state * np.exp(logs[t, :, None, None]) * (position > 0)
            missed = v[t] - np.einsum("hk,hkv->hv", k[t], state)
            state = state + np.einsum("hk,h,hv->hkv", k[t], strength[t], missed)
            y[t] = np.einsum("hk,hkv->hv", q[t], state)
        return y

    def uniform(low, *shape):
        return make.given([TOKENS, *shape], make.rng.uniform(low, 0.9, (make.length, *shape)))

    rows, _ = make.given([TOKENS], np.arange(make.length))
    positions, at = make.given([TOKENS], np.arange(make.length) % 6)
    drawn = [*(uniform(-0.9, 2, width) for width in (2, 3, 3, 2)), uniform(0.1, 2), uniform(0, 2)]
    (dy, *inputs), (d, q, k, v, decay, strength) = zip(*drawn, strict=True)
    found = delta_rule_gradient.apply([dy, rows, positions, *inputs], {})
    yield from zip(found, _slopes(recur, (q, k, v, np.log(decay), strength), d), strict=True)


@case
def grids(make):
    x, a = make.floats(TOKENS, 2, 4, 6)
    pairs = np.stack([a[:, :, :-1], a[:, :, 1:]], -1)
    yield ir.im2col(x, kernel=(1, 2)), pairs.reshape(len(a), 2, 3, 12)
    yield ir.pool(x, kernel=(1, 2), stride=(1, 2), mode="max"), pairs[:, :, ::2].max(-1)
    yield ir.interpolate(x, size=(2, 2)), pairs[:, :, ::2].mean(-1)
    overlapped = np.zeros((len(a), 2, 5, 3))
    overlapped[:, :, :-1] += a[..., ::2]
    overlapped[:, :, 1:] += a[..., 1::2]
    yield ir.col2im(x, kernel=(1, 2)), overlapped
