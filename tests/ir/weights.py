"""Seeded tensors of every type."""

import gguf
import ml_dtypes
import numpy as np

from ferrule import ir

# Where each block format keeps its half-precision scale, and its minimum if it has one.
_HALVES = {
    **dict.fromkeys((ir.Q8_0, ir.Q4_0, ir.Q5_0, ir.IQ4_NL), slice(0, 2)),
    **dict.fromkeys((ir.Q4_1, ir.Q5_1, ir.Q4_K, ir.Q5_K), slice(0, 4)),
    ir.Q6_K: slice(208, 210),
}
_FLOATS = {ir.F32: np.float32, ir.F16: np.float16, ir.BF16: ml_dtypes.bfloat16}


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def random_weight(rng, dtype, *shape, fill=None):
    """Random bytes, or the byte `fill`, under finite scales: codes that no quantizer would make."""
    if dtype in _FLOATS:
        data = normal(rng, *shape).astype(_FLOATS[dtype])
    else:
        count = dtype.nbytes(shape) // dtype.block_bytes
        data = rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)
        if fill is not None:
            data[:] = fill
        halves = data[:, _HALVES[dtype]]
        # As in a real file, a minimum is about half of the range of the codes.
        size = np.array([2.0**-dtype.bits, 0.5])[: halves.shape[1] // 2]
        size /= 32 if dtype.block == 256 else 1
        halves[:] = (normal(rng, count, len(size)) * size).astype("f2").view(np.uint8)
    return ir.Weight("w", dtype, shape, data.reshape(-1).view(np.uint8))


def gguf_values(weight):
    kind = gguf.GGMLQuantizationType[weight.dtype.name.upper()]
    rows = weight.data.reshape(-1, weight.dtype.nbytes(weight.shape[-1:]))
    return gguf.dequantize(rows, kind).reshape(weight.shape)
