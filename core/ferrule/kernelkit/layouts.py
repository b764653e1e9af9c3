"""How each block format lies on a device: as planes, losslessly and at the size of its file.

A group is 32 consecutive values. A plane holds one part of every group of a tensor, so that
neighbouring threads read neighbouring, aligned words. `kernels/formats.h` has the terms in which a
layout is described, and the decoders know those and no GGUF type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ferrule import ir
from ferrule.ir import Array, DType, Weight
from ferrule.ir.dtypes import WRITABLE
from ferrule.kernelkit import repacking
from ferrule.kernelkit.kernel import PORTABLE, read_defines

GROUP = 32
_DECODERS = "formats.h", "planes.h", "codes.h", "values.h"


@dataclass(frozen=True)
class _Layout:
    repack: Callable[[Array], list[Array]]
    words: int
    scheme: str
    spare: int = 0
    factor: int = 0
    coding: str = "LINEAR"
    high: int = 0
    parity: bool = False


_LAYOUTS = {
    ir.Q8_0: _Layout(repacking.q8_0, 8, "DIRECT", 16, 16),
    ir.Q4_0: _Layout(repacking.nibbles, 4, "DIRECT", 16, 16),
    ir.Q4_1: _Layout(repacking.nibbles, 4, "DIRECT_PAIR"),
    ir.Q5_0: _Layout(repacking.five_bits, 5, "DIRECT", 16, 16),
    ir.Q5_1: _Layout(repacking.five_bits, 5, "DIRECT_PAIR"),
    ir.Q2_K: _Layout(repacking.q2_k, 2, "NESTED_PAIR", 16, 8),
    ir.Q3_K: _Layout(repacking.q3_k, 3, "NESTED", 12, 6),
    ir.Q4_K: _Layout(repacking.q4_k, 4, "NESTED_PAIR", 0, 12),
    ir.Q5_K: _Layout(repacking.q5_k, 5, "NESTED_PAIR", 0, 12),
    ir.Q6_K: _Layout(repacking.q6_k, 6, "NESTED", 16, 8),
    ir.IQ4_NL: _Layout(repacking.nibbles, 4, "DIRECT", 16, 16, "NON_LINEAR"),
    ir.IQ4_XS: _Layout(repacking.iq4_xs, 4, "NESTED", 6, 6, "NON_LINEAR"),
    ir.IQ3_S: _Layout(repacking.iq3_s, 3, "NESTED_ODD", 12, 4, "FOURS", high=1),
    ir.IQ3_XXS: _Layout(repacking.iq3_xxs, 3, "NESTED_ODD", 0, 4, "FOURS", parity=True),
    ir.IQ2_S: _Layout(repacking.iq2_s, 2, "NESTED_ODD", 16, 4, "EIGHTS", high=2),
    ir.IQ2_XS: _Layout(repacking.iq2_xs, 2, "NESTED_ODD", 8, 4, "EIGHTS", high=1, parity=True),
    ir.IQ2_XXS: _Layout(repacking.iq2_xxs, 2, "NESTED_ODD", 0, 4, "EIGHTS", parity=True),
    ir.IQ1_S: _Layout(repacking.iq1_s, 1, "NESTED_ODD", 16, 3, "NUDGED", high=3),
    ir.IQ1_M: _Layout(repacking.iq1_m, 1, "NESTED_ODD", 22, 3, "NUDGED", high=3),
    ir.TQ1_0: _Layout(repacking.tq1_0, 1, "BLOCKWISE", 20, 0, "TRITS"),
    ir.TQ2_0: _Layout(repacking.tq2_0, 2, "BLOCKWISE"),
    ir.MXFP4: _Layout(repacking.nibbles, 4, "E8M0", 8, 8, "E2M1"),
    ir.NVFP4: _Layout(repacking.nvfp4, 4, "E4M3", 16, 8, "E2M1"),
}

_MAGNIFIED = {ir.IQ3_S: 8, ir.IQ3_XXS: 2}
"""Their scales are so many times `NESTED_ODD`'s. Their grids make up for it, and still fit int8."""


def format_of(dtype: DType, *, state: bool = False) -> int:
    """The word that tells a kernel how to decode a tensor. A state is never repacked."""
    code = read_defines(PORTABLE / "formats.h")
    if not dtype.quantized:
        return code["WORDS" if dtype.bits == 32 else dtype.name.upper()]
    if state and dtype in WRITABLE:  # No op writes another block format, so those stay zeros.
        return code[f"STORED_{dtype.name.upper()}"]
    layout = _LAYOUTS[dtype]
    fields = {
        "BITS": layout.words,
        "SPARE": layout.spare // 2,
        "FACTOR": layout.factor,
        "SIDED": dtype.group < GROUP,
        "SCHEME": code[layout.scheme],
        "CODING": code[layout.coding],
        "ZERO": (128 if dtype.codebook else dtype.zero).bit_length(),
        "HIGH": layout.high,
        "PARITY": layout.parity,
    }
    return code["PLANES"] + sum(value << code[f"{name}_AT"] for name, value in fields.items())


@functools.cache
def foundation() -> str:
    """The `Values` type and its decoders. `EACH_FORMAT(X)` applies a macro to every format."""
    each = " ".join(f"X({format}u)" for format in _every_format())
    decoders = ((PORTABLE / name).read_text(encoding="utf-8") for name in _DECODERS)
    return "\n".join([f"#define EACH_FORMAT(X) {each}", *decoders])


def _every_format() -> list[int]:
    """The formats of weights, and of states."""
    types = ir.dtypes.WEIGHT_TYPES
    return sorted({format_of(dtype, state=state) for dtype in types for state in (False, True)})


def has_layout(dtype: DType) -> bool:
    return dtype in _LAYOUTS or dtype in (ir.I32, ir.F32, ir.F16, ir.BF16)


def planes(dtype: DType, data: Array) -> list[Array]:
    """The planes of some whole blocks, each as flat bytes."""
    parts = _LAYOUTS[dtype].repack(data.reshape(-1, dtype.block_bytes))
    return [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]


@functools.cache
def packed_grid(dtype: DType) -> Array:
    """The bytes that end a weight of this type, as `grid_codes` in `kernels/codes.h` reads them.
    With a grid of its own, a weight needs no other buffer and a kernel no table in its source."""
    if dtype.grid is None:
        return np.zeros(0, np.uint8)
    if dtype in _MAGNIFIED:
        return (dtype.grid * _MAGNIFIED[dtype]).astype(np.uint8).reshape(-1)
    digits = np.searchsorted(np.unique(dtype.grid), dtype.grid).astype(np.uint8)
    return np.asarray(digits[:, :4] | digits[:, 4:] << 4).reshape(-1)


def placed_bytes(weight: Weight) -> int:
    """What it takes on a device. A grid starts at a whole word."""
    grid = len(packed_grid(weight.dtype))
    return weight.nbytes + (-weight.nbytes % 4 + grid if grid else 0)
