"""The tolerances admit a backend that takes every liberty that they are meant to allow."""

import numpy as np
import pytest

from ferrule import conformance, ir
from ferrule.conformance.case import Mismatch
from ferrule.conformance.tolerances import BY_OP
from ferrule.conformance.trial import compare
from ferrule.ir.tensor import OPS
from tests.conformance.interpreted import Executable, Interpreted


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


def attention(call, q, sequences, positions, ends, table, keys, values):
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
            weights = exp(None, scores - scores.max(-1, keepdims=True))
            mixed = rounded(weights) @ values[at].swapaxes(0, 1) / weights.sum(-1, keepdims=True)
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


def store(rows_at):
    def kernel(call, *arguments):
        rows, dtype = arguments[rows_at], call.inputs[0].dtype
        rows = half(rows) if dtype is ir.F16 else int8(rows, np.trunc) if dtype.quantized else rows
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
        **dict.fromkeys(("rms_norm", "glu"), off_by(8)),
        **dict.fromkeys(("sin", "cos"), in_turns),
        "matmul": matmul,
        "attention": attention,
        "exp": exp,
        "reduce_sum": reduce_sum,
        "cache_write": store(1),
    },
    executable=Flushing,
)


@pytest.mark.parametrize(
    ("full", "match"),
    [
        pytest.param(False, r"^(op(?!.*limit300)|model|graph)", id="small"),
        pytest.param(True, "^(op|model|graph)", marks=pytest.mark.slow, id="full"),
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
