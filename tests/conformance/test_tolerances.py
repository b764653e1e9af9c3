"""The tolerances admit a backend that takes every liberty that they are meant to allow."""

import numpy as np
import pytest

from ferrule import conformance, ir
from ferrule.conformance.case import Mismatch
from ferrule.conformance.tolerances import BY_OP
from ferrule.conformance.trial import compare
from ferrule.ir.tensor import OPS
from tests.conformance.interpreted import Call, Executable, Interpreted


def half(x):
    """To float16 toward zero, the worse of the roundings that GPUs have."""
    nearest = x.astype(np.float16)
    return np.where(abs(nearest) > abs(x), np.nextafter(nearest, 0), nearest).astype(np.float32)


def blocks(x):
    return x.reshape(*x.shape[:-1], x.shape[-1] // 32, 32)


def int8(x, rounding=np.rint):
    step = np.abs(blocks(x)).max(-1, keepdims=True) / 127
    return (rounding(blocks(x) / np.where(step, step, 1) * 1.000001) * half(step)).reshape(x.shape)


def matmul(call, x, w):
    dtype = call.inputs[1].dtype
    if dtype.quantized:  # The codes meet int8 activations, and each block's least meets floats.
        least = blocks(w).min(-1).repeat(32, -1)
        # A half cannot hold every MXFP4 weight, unless a power of two is taken out of its row.
        unit = 2.0 ** np.frexp(abs(w).max(-1, keepdims=True))[1] if dtype is ir.MXFP4 else 1
        return call(int8(x), (half((w - least) / unit) * unit).astype(w.dtype)) + call(x, least)
    if dtype is ir.F16:
        return call(half(x), w)
    total = 0
    for k in range(0, x.shape[-1], 4):
        total = total + call(x[..., k : k + 4], w[..., k : k + 4]).astype(np.float32)
    return total


def by_expert(call, x, ids, w):
    product = Call(OPS["matmul"].evaluate, (None, call.inputs[-1]), {})
    y = np.empty((*ids.shape, w.shape[1]), np.float32)
    for expert in np.unique(ids):
        y[ids == expert] = matmul(product, x[ids == expert], w[expert])
    return y


def expert_matmul(call, x, ids, w):
    return by_expert(call, x[:, None].repeat(ids.shape[1], 1), ids, w)


def expert_sum(call, x, ids, weights, w):
    return (by_expert(call, x, ids, w) * weights[..., None]).sum(1)


def matmul_transposed(call, x, w):
    """Each side is scaled by a power of two, and rounded along the sum."""
    dtype = call.inputs[-1].dtype
    if dtype is not ir.F16 and not dtype.quantized:
        return x @ w
    x, columns = (np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -len(w) % 32)]) for a in (x, w.T))
    of_x, of_w = (2.0 ** (np.frexp(a)[1] - 14) for a in (abs(x).max(-1)[..., None], abs(w).max()))
    rounded = int8 if dtype.quantized else half
    return (rounded(x / of_x) * of_x) @ (rounded(columns / of_w) * of_w).T


def sigmoid(x):
    return 1 / (1 + exp(None, -x))


def glu(call, gate, up):
    match call.attrs["activation"]:
        case "gelu":
            return gate / 2 * (1 + np.tanh(0.79788456 * (gate + 0.044715 * gate**3))) * up
        case "clamped":
            gate = np.minimum(gate, 7)
            return gate * sigmoid(1.702 * gate) * (up.clip(-7, 7) + 1)
    return off_by(8)(call, gate, up)


def route(call, logits, *bias):
    if call.attrs["scoring"] == "softmax":
        scores = exp(None, logits - logits.max(-1, keepdims=True))
        scores *= 1 / scores.cumsum(-1)[:, -1:]
    else:
        scores = sigmoid(logits)
    ids = np.argsort(-(scores + bias[0] if bias else logits), stable=True)[:, : call.attrs["k"]]
    weights = np.take_along_axis(np.where(scores < 2.0**-126, 0, scores), ids, -1)
    if call.attrs["normalize"]:
        weights *= 1 / np.maximum(weights.sum(-1, keepdims=True), 2.0**-14)
    return ids, weights * call.attrs["scale"]


def chunked_delta_net(call, pool, runs, positions, sources, targets, *inputs):
    """In float32, with one triangular solve for every 64 tokens."""
    q, k, v, alpha, beta, rate, bias = inputs
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + call.attrs["eps"]) for x in (q, k))
    step = alpha + bias
    logs = rate * (np.maximum(step, 0) + np.log(1 + exp(None, -abs(step))))
    each = q * q.shape[-1] ** -0.5, k, v, logs[..., None], sigmoid(beta)[..., None]
    pool, y = pool.copy(), np.empty_like(v)
    for run, (source, target) in enumerate(zip(sources, targets, strict=True)):
        tokens = np.flatnonzero(runs == run)
        state = pool[source] if positions[tokens[0]] else np.zeros_like(pool[0])
        for chunk in np.split(tokens, range(64, len(tokens), 64)):
            q, k, v, logs, strength = (x[chunk].swapaxes(0, 1) for x in each)
            total = logs.cumsum(1)
            between, since = np.tril(exp(None, total - total.mT)), exp(None, total)
            overlaps = np.tril(strength * (k @ k.mT) * between, -1)
            changes = strength * (v - since * (k @ state))
            for i in range(len(chunk)):
                changes[:, i] -= (overlaps[:, i, None] @ changes)[:, 0]
            y[chunk] = (since * (q @ state) + (q @ k.mT * between) @ changes).swapaxes(0, 1)
            state = since[:, -1:] * state + (k.mT * between[:, -1:]) @ changes
        pool[target] = state
    return pool, y


def attention(call, q, sequences, positions, ends, table, keys, values, *sinks):
    exact = all(pool.dtype is ir.F32 for pool in call.inputs[5:])
    rounded = (lambda x: x) if exact else half
    q, keys, values = rounded(q * np.float32(call.attrs["scale"])), rounded(keys), rounded(values)
    _, heads, page, width = keys.shape
    window, out = call.attrs["window"], np.zeros((*q.shape[:2], values.shape[-1]), np.float32)
    for t, end in enumerate(ends):
        seen = np.arange(max(0, positions[t] - window + 1) if window else 0, end)
        if seen.size:
            at = table[sequences[t], seen // page], slice(None), seen % page
            scores = q[t].reshape(heads, -1, width) @ keys[at].transpose(1, 2, 0)
            scores = np.concatenate([scores, *(x.reshape(heads, -1, 1) for x in sinks)], -1)
            weights = exp(None, scores - scores.max(-1, keepdims=True))
            mixed = rounded(weights[..., : seen.size]) @ values[at].swapaxes(0, 1)
            mixed /= weights.sum(-1, keepdims=True)
            out[t] = mixed.reshape(out.shape[1:])
    return out


def exp(_, x):
    return np.exp2(x * np.float32(np.log2(np.e)))


def off_by(steps):
    def kernel(call, *arguments):
        result = np.asarray(call(*arguments))
        return result * np.float32(1 + steps * 2.0**-23) if result.dtype.kind == "f" else result

    return kernel


def reduce_sum(call, x):
    axis = call.attrs["axis"]
    return x.cumsum(axis, x.dtype).take([-1], axis) if x.shape[axis] else call(x)


def in_turns(call, x):
    return call(x * np.float32(0.5 / np.pi) % 1 * (2 * np.pi))


def int4(x):
    """The last of equal peaks sets the scale, which is rounded before it divides."""
    backward = blocks(x)[..., ::-1]
    step = half(np.take_along_axis(backward, abs(backward).argmax(-1, keepdims=True), -1) / -8)
    return (np.rint(blocks(x) / np.where(step, step, 1)).clip(-8, 7) * step).reshape(x.shape)


ROUNDINGS = {ir.F32: np.copy, ir.F16: half, ir.Q8_0: lambda x: int8(x, np.trunc), ir.Q4_0: int4}


def store(rows_at):
    def kernel(call, *arguments):
        rows = ROUNDINGS[call.inputs[0].dtype](arguments[rows_at])
        return call(*arguments[:rows_at], rows, *arguments[rows_at + 1 :])

    return kernel


class Flushing(Executable):
    def store(self, tensor, values):
        if tensor.dtype is ir.F32:
            values = np.where(np.abs(values) < 2.0**-126, 0 * values, values)
        super().store(tensor, values)


LIBERAL = Interpreted(
    {
        **dict.fromkeys(("div", "sqrt", "log"), off_by(3)),
        **dict.fromkeys(("attention", "sink_attention"), attention),
        "rms_norm": off_by(8),
        "glu": glu,
        "route": route,
        "expert_matmul": expert_matmul,
        "expert_sum": expert_sum,
        "delta_net": chunked_delta_net,
        **dict.fromkeys(("sin", "cos"), in_turns),
        "matmul": matmul,
        "matmul_transposed": matmul_transposed,
        "exp": exp,
        "reduce_sum": reduce_sum,
        "cache_write": store(1),
    },
    executable=Flushing,
)


@pytest.mark.parametrize(
    ("full", "match"),
    [
        pytest.param(False, r"^(op(?!.*limit300)|gradient|model|graph)", id="small"),
        pytest.param(True, "^(op|gradient|model|graph)", marks=pytest.mark.slow, id="full"),
    ],
)
def test_every_allowed_rounding_passes(full, match):
    report = conformance.run(LIBERAL, full=full, match=match)
    assert report.passed == len(report.results), str(report)


def test_every_op_has_a_tolerance():
    assert BY_OP.keys() == OPS.keys()


@pytest.mark.parametrize("allowed", [0, 1, np.inf, np.nan])
@pytest.mark.parametrize("pair", [(np.nan, 1), (1, np.nan), (np.inf, 1), (np.inf, -np.inf)])
def test_no_tolerance_covers_a_wrong_nan_or_infinity(pair, allowed):
    actual, expected = np.array(pair)[:, None]
    with pytest.raises(Mismatch, match="1 of 1 values"):
        compare("It", actual, expected, allowed)
