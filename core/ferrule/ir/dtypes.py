"""Element types: the plain ones and GGUF's block formats, in one table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, repr=False, eq=False)
class DType:
    """How the values along a tensor's last axis are stored.

    A block of `block` values takes `block_bytes`. In a block format a value is
    `scale * (code - zero) + minimum`, or `scale * codebook[code]`, where a code has `bits` bits
    and `group` values share a scale. A block of several groups stores their scales as small
    integers, which multiply one half-precision scale; the FP4 types store 8-bit floats instead.
    A type with a `grid` does not store its codes: each run of values is an entry of that.
    """

    name: str
    gguf_id: int
    block: int
    block_bytes: int
    bits: int
    group: int = 1
    zero: int = 0
    has_minimum: bool = False
    codebook: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def quantized(self) -> bool:
        return self.block > 1

    @cached_property
    def grid(self) -> Array | None:
        """int8[entries, 4 or 8]: the runs of magnitudes that the blocks of an IQ2 or IQ3 type index
        and then sign. In IQ1 they are -1, 0 or 1, and a level is 8 times that, plus or minus 1."""
        if not self.name.startswith(("iq1", "iq2", "iq3")):
            return None
        import gguf.quants  # Slow to import, and not needed for the other types.

        described = getattr(gguf.quants, self.name.upper())
        described.init_grid()
        return np.array(described.grid, np.int8).reshape(described.grid_shape)

    def nbytes(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    def decode(self, data: Array, shape: Sequence[int]) -> Array:
        """The values that the bytes `data` hold: int32 for I32, and float32 for all else."""
        if self in _NUMPY:
            stored = data.reshape(-1).view(_NUMPY[self]).reshape(shape)
            return stored.astype(np.float32) if self is F16 else stored
        if self is BF16:  # The upper half of a float32.
            return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(shape)
        if not data.size:
            return np.zeros(shape, np.float32)
        import gguf  # Slow to import, and few quantized files need it to run.

        blocks = data.reshape(-1, self.block_bytes)
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType(self.gguf_id))
        return values.reshape(shape)

    def encode(self, values: Array) -> Array:
        """`values` as flat bytes. Only the types in `WRITABLE` are sure to have an encoder."""
        if self in _NUMPY:
            return np.ascontiguousarray(values, _NUMPY[self]).reshape(-1).view(np.uint8)
        if not values.size:
            return np.zeros(0, np.uint8)
        import gguf

        blocks = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
        return gguf.quantize(blocks, gguf.GGMLQuantizationType(self.gguf_id)).reshape(-1)


_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1, doubled.
_IQ3_S = (*range(1, 16, 2), *range(-1, -16, -2))
_IQ3_XXS = (4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62)
_IQ2 = (8, 25, 43, -8, -25, -43)
_IQ1 = (-7, 1, 9, -9, -1, 7)

I32 = DType("i32", 26, 1, 4, bits=32)
F32 = DType("f32", 0, 1, 4, bits=32)
F16 = DType("f16", 1, 1, 2, bits=16)
BF16 = DType("bf16", 30, 1, 2, bits=16)
Q8_0 = DType("q8_0", 8, 32, 34, bits=8, group=32, zero=128)
Q4_0 = DType("q4_0", 2, 32, 18, bits=4, group=32, zero=8)
Q4_1 = DType("q4_1", 3, 32, 20, bits=4, group=32, has_minimum=True)
Q5_0 = DType("q5_0", 6, 32, 22, bits=5, group=32, zero=16)
Q5_1 = DType("q5_1", 7, 32, 24, bits=5, group=32, has_minimum=True)
Q2_K = DType("q2_k", 10, 256, 84, bits=2, group=16, has_minimum=True)
Q3_K = DType("q3_k", 11, 256, 110, bits=3, group=16, zero=4)
Q4_K = DType("q4_k", 12, 256, 144, bits=4, group=32, has_minimum=True)
Q5_K = DType("q5_k", 13, 256, 176, bits=5, group=32, has_minimum=True)
Q6_K = DType("q6_k", 14, 256, 210, bits=6, group=16, zero=32)
IQ4_NL = DType("iq4_nl", 20, 32, 18, bits=4, group=32, codebook=_NON_LINEAR)
IQ4_XS = DType("iq4_xs", 23, 256, 136, bits=4, group=32, codebook=_NON_LINEAR)
IQ3_S = DType("iq3_s", 21, 256, 110, bits=4, group=32, codebook=_IQ3_S)
IQ3_XXS = DType("iq3_xxs", 18, 256, 98, bits=4, group=32, codebook=_IQ3_XXS)
IQ2_S = DType("iq2_s", 22, 256, 82, bits=3, group=16, codebook=_IQ2)
IQ2_XS = DType("iq2_xs", 17, 256, 74, bits=3, group=16, codebook=_IQ2)
IQ2_XXS = DType("iq2_xxs", 16, 256, 66, bits=3, group=32, codebook=_IQ2)
IQ1_S = DType("iq1_s", 19, 256, 50, bits=3, group=32, codebook=_IQ1)
IQ1_M = DType("iq1_m", 29, 256, 56, bits=3, group=16, codebook=_IQ1)
TQ1_0 = DType("tq1_0", 34, 256, 54, bits=2, group=256, zero=1)
TQ2_0 = DType("tq2_0", 35, 256, 66, bits=2, group=256, zero=1)
MXFP4 = DType("mxfp4", 39, 32, 17, bits=4, group=32, codebook=_FP4)
NVFP4 = DType("nvfp4", 40, 64, 36, bits=4, group=16, codebook=_FP4)

BY_NAME = {dtype.name: dtype for dtype in [*globals().values()] if isinstance(dtype, DType)}
"""Every type above, in that order."""
BY_GGUF_ID = {dtype.gguf_id: dtype for dtype in BY_NAME.values()}
WEIGHT_TYPES = tuple(dtype for dtype in BY_NAME.values() if dtype is not I32)
WRITABLE = (F32, F16, Q8_0, Q4_0)
"""The types that an op can store values in, and so the types that a cache can have."""

_NUMPY: dict[DType, type[np.generic]] = {I32: np.int32, F32: np.float32, F16: np.float16}


def array_type(dtype: DType) -> type[np.generic]:
    """What its values are once decoded, and so what a graph's inputs and outputs are."""
    return np.int32 if dtype is I32 else np.float32


def _named(name: str) -> DType:
    return BY_NAME[name]
