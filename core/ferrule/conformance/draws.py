"""Seeded tensors of every type."""

from __future__ import annotations

import numpy as np

from ferrule import ir
from ferrule.ir import Array, DType, Weight

# Where each block format keeps its half-precision scale, and its minimum if it has one.
_HALVES = {
    **dict.fromkeys((ir.Q6_K, ir.Q3_K, ir.TQ1_0, ir.TQ2_0), slice(-2, None)),
    ir.Q2_K: slice(-4, None),
}
"""Where a block has its scale and minimum, if they do not come first."""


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
    elif dtype is ir.Q2_K:  # Likewise, with 4-bit factors.
        minimum = -minimum
        blocks[:, :16] = blocks[:, :16] % 16 * 0x11
    elif dtype is ir.TQ2_0:  # Its fourth code, which is not ternary, becomes a zero.
        blocks &= ~((blocks & 0x55) << 1)
    scales = rng.uniform(0.75, 1.25, (len(blocks), 1)) * [1, minimum]
    scales *= rms / _scaled(dtype, shape, blocks, scales).values().std()
    return _scaled(dtype, shape, blocks, scales)


def layer_stack(
    rng: np.random.Generator, dtype: DType, count: int, rows: int, columns: int, gain: float = 1
) -> Weight:
    flat = layer_weight(rng, dtype, count * rows, columns, gain)
    return Weight("w", dtype, (count, rows, columns), flat.data)


def _random_blocks(rng: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> Array:
    count = dtype.nbytes(shape) // dtype.block_bytes
    return rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)


def _scaled(dtype: DType, shape: tuple[int, ...], blocks: Array, scales: Array) -> Weight:
    """`scales` has a scale and a minimum for each block."""
    halves = scales[:, : 1 + dtype.has_minimum].astype("f2")
    if dtype is ir.MXFP4:  # The nearest power of two. It multiplies doubled levels.
        blocks[:, 0] = np.rint(np.log2(np.abs(scales[:, 0]))) + 128
    elif dtype is ir.NVFP4:  # Four 8-bit floats, which some of the codes set apart.
        blocks[:, :4] = _e4m3(2 * np.abs(scales[:, :1]) * (0.5 + blocks[:, 4:8] / 256))
    elif dtype is ir.IQ1_M:  # A nibble of the half tops each of the last four 16-bit words.
        nibbles = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        blocks[:, _HALVES.get(dtype, slice(2 * halves.shape[1]))] = halves.view(np.uint8)
    return Weight("w", dtype, shape, blocks.reshape(-1))


def _e4m3(values: Array) -> Array:
    """The nearest codes that are neither zero nor NaN. Such a float is 256 times the half that
    has its bits, 7 places up."""
    halves = (values / 256).astype("f2").view(np.uint16)
    return np.asarray(np.clip((halves + 64) >> 7, 1, 126))


def whole_blocks(dtype: DType, at_least: int) -> int:
    """The shortest such row that `dtype` can hold."""
    return -(-at_least // dtype.block) * dtype.block
