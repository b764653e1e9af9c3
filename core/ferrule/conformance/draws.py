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
    rng: np.random.Generator, dtype: DType, *shape: int, fill: int | None = None
) -> Weight:
    """Random bytes, or the byte `fill`, under finite scales: codes that no quantizer would make."""
    if not dtype.quantized:
        return Weight("w", dtype, shape, dtype.encode(normal(rng, *shape)))
    blocks = _random_blocks(rng, dtype, shape)
    if fill is not None:
        blocks[:] = fill
    # As in a real file, a minimum is about half of the range of the codes.
    size = np.array([2.0**-dtype.bits, 0.5]) / (32 if dtype.block == 256 else 1)
    return _scaled(dtype, shape, blocks, normal(rng, len(blocks), 2) * size)


def layer_weight(
    rng: np.random.Generator, dtype: DType, rows: int, columns: int, gain: float = 1
) -> Weight:
    """Like a trained matrix, it is centred and has even scales. Its products are `gain` times
    the size of its input."""
    shape, rms = (rows, columns), gain * columns**-0.5
    if not dtype.quantized:
        return Weight("w", dtype, shape, dtype.encode(normal(rng, *shape) * rms))
    blocks = _random_blocks(rng, dtype, shape)
    minimum = -(2**dtype.bits - 1) / 2
    if dtype in (ir.Q4_K, ir.Q5_K):  # They subtract it. Each group's 6-bit factors are made equal.
        minimum = -minimum
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 0x11
    scales = rng.uniform(0.75, 1.25, (len(blocks), 1)) * [1, minimum]
    scales *= rms / _scaled(dtype, shape, blocks, scales).values().std()
    return _scaled(dtype, shape, blocks, scales)


def _random_blocks(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    count = dtype.nbytes(shape) // dtype.block_bytes
    return rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)


def _scaled(dtype: DType, shape: tuple[int, ...], blocks: Array, scales: Array) -> Weight:
    """`scales` has a scale and a minimum for each block."""
    blocks[:, _HALVES[dtype]] = scales[:, : 1 + dtype.has_minimum].astype("f2").view(np.uint8)
    return Weight("w", dtype, shape, blocks.reshape(-1))


def whole_blocks(dtype: DType, at_least: int) -> int:
    """The shortest such row that `dtype` can hold."""
    return -(-at_least // dtype.block) * dtype.block
