"""Seeded tensors of every type."""

from __future__ import annotations

import numpy as np

from ferrule import ir
from ferrule.ir import Array, DType, Weight

# Where each block format keeps its half-precision scale, and its minimum if it has one.
_HALVES = {
    **dict.fromkeys((ir.Q8_0, ir.Q4_0, ir.Q5_0, ir.IQ4_NL), slice(0, 2)),
    **dict.fromkeys((ir.Q4_1, ir.Q5_1, ir.Q4_K, ir.Q5_K), slice(0, 4)),
    ir.Q6_K: slice(208, 210),
}


def normal(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape).astype(np.float32)


def random_weight(
    rng: np.random.Generator, dtype: DType, *shape: int, fill: int | None = None, rms: float = 1
) -> Weight:
    """Random bytes, or the byte `fill`, under finite scales: codes that no quantizer would make."""
    if not dtype.quantized:
        return Weight("w", dtype, shape, dtype.encode(normal(rng, *shape) * rms))
    count = dtype.nbytes(shape) // dtype.block_bytes
    data = rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)
    if fill is not None:
        data[:] = fill
    halves = data[:, _HALVES[dtype]]
    # As in a real file, a minimum is about half of the range of the codes.
    size = np.array([2.0**-dtype.bits, 0.5])[: halves.shape[1] // 2]
    scales = normal(rng, count, len(size)) * size
    halves[:] = scales.astype(np.float16).view(np.uint8)
    found = np.sqrt(np.square(dtype.decode(data, shape)).mean()) or 1
    halves[:] = (scales * rms / found).astype(np.float16).view(np.uint8)
    return Weight("w", dtype, shape, data.reshape(-1))


def whole_blocks(dtype: DType, at_least: int) -> int:
    """The shortest such row that `dtype` can hold."""
    return -(-at_least // dtype.block) * dtype.block
