"""Repacks every block format, losslessly and to the same size, as planes.

A group is 32 consecutive values. A plane holds one part of every group of a tensor, so that
neighbouring threads read neighbouring, aligned words. `kernels/values.h` gives the order of the
planes and decodes them; it knows bit widths and scale schemes, and no GGUF type.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ferrule import ir
from ferrule.ir import Array, DType
from ferrule.kernelkit.kernel import PORTABLE, read_defines

GROUP = 32
_LOW = np.uint32(0x0F0F0F0F)


def format_of(dtype: DType, *, state: bool = False) -> int:
    """The word that tells a kernel how to decode a tensor. A state is never repacked."""
    code = read_defines(PORTABLE / "values.h")
    if not dtype.quantized:
        return code["WORDS" if dtype.bits == 32 else dtype.name.upper()]
    if state and dtype is ir.Q8_0:  # No op writes another block format, so those stay zeros.
        return code["STORED_Q8_0"]
    scheme = "NESTED" if dtype.block > GROUP else "DIRECT"
    return (
        code["PLANES"]
        | dtype.bits << code["BITS_AT"]
        | code[f"{scheme}_PAIR" if dtype.has_minimum else scheme] << code["SCHEME_AT"]
        | bool(dtype.codebook) << code["CODEBOOK_AT"]
        | (128 if dtype.codebook else dtype.zero) << code["ZERO_AT"]
    )


def foundation() -> str:
    """The `Values` type and its decoders. `EACH_FORMAT(X)` applies a macro to every format."""
    each = " ".join(f"X({format}u)" for format in _every_format())
    return f"#define EACH_FORMAT(X) {each}\n" + (PORTABLE / "values.h").read_text(encoding="utf-8")


def _every_format() -> list[int]:
    """The formats of weights, and of states."""
    types = ir.dtypes.WEIGHT_TYPES
    return sorted({format_of(dtype, state=state) for dtype in types for state in (False, True)})


def has_layout(dtype: DType) -> bool:
    return dtype in _PLANES or dtype in (ir.I32, ir.F32, ir.F16, ir.BF16)


def planes(dtype: DType, data: Array) -> list[Array]:
    """The planes of some whole blocks, each as flat bytes."""
    parts = _PLANES[dtype](data.reshape(-1, dtype.block_bytes))
    return [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]


def _words(blocks: Array, *shape: int) -> Array:
    return np.ascontiguousarray(blocks).view(np.uint32).reshape(-1, *shape)


def _plane(codes: Array, bits: int) -> Array:
    """Packs uint32[..., 8], a code in the low bits of each byte, as uint32[..., bits]."""
    codes = codes & np.uint32(0x01010101 * (2**bits - 1))
    plane = codes[..., :bits].copy()
    for at in range(bits, 8, bits):
        plane |= codes[..., at : at + bits] << np.uint32(at)
    return plane


def _q8_0(blocks: Array) -> list[Array]:
    return [blocks[:, 2:18] ^ 0x80, blocks[:, 18:] ^ 0x80, blocks[:, :2]]


def _nibbles(blocks: Array) -> list[Array]:
    return [blocks[:, -16:], blocks[:, :-16]]


def _five_bits(blocks: Array) -> list[Array]:
    fifth = np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little")
    return [blocks[:, -16:], _plane(_words(fifth, 8), 1), blocks[:, :-20]]


def _k_nibbles(blocks: Array) -> Array:
    """In the file, 32 bytes hold one group in their low halves and the next in their high."""
    stored = _words(blocks[:, -128:], 2, 4)
    first, second = stored[:, 0], stored[:, 1]
    even, odd = first & _LOW | (second & _LOW) << 4, first >> 4 & _LOW | second & ~_LOW
    return np.stack([even, odd], 1)


def _k_header(blocks: Array) -> Array:
    """Each group's scale and minimum become 12 bits: a byte, and a nibble of the last word."""
    a, b, c = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([a & 63, c & 15 | a >> 6 << 4])
    minimums = np.hstack([b & 63, c >> 4 | b >> 6 << 4])
    rest = minimums >> 2
    return np.hstack([blocks[:, :4], scales | minimums << 6, rest[:, ::2] | rest[:, 1::2] << 4])


def _q4_k(blocks: Array) -> list[Array]:
    return [_k_nibbles(blocks), _k_header(blocks)]


def _q5_k(blocks: Array) -> list[Array]:
    fifth = _words(blocks[:, 16:48], 1, 8) >> np.arange(8, dtype=np.uint32)[:, None]
    return [_k_nibbles(blocks), _plane(fifth, 1), _k_header(blocks)]


def _q6_k(blocks: Array) -> list[Array]:
    low = _words(blocks[:, :128], 2, 8)
    high = _words(blocks[:, 128:192], 1, 8) >> np.arange(0, 8, 2, dtype=np.uint32)[:, None]
    nibbles = _plane(np.concatenate([low, low >> 4], 1), 4)
    return [nibbles, _plane(high, 2), blocks[:, 192:208], blocks[:, 208:]]


_PLANES: dict[DType, Callable[[Array], list[Array]]] = {
    ir.Q8_0: _q8_0,
    ir.Q4_0: _nibbles,
    ir.Q4_1: _nibbles,
    ir.IQ4_NL: _nibbles,
    ir.Q5_0: _five_bits,
    ir.Q5_1: _five_bits,
    ir.Q4_K: _q4_k,
    ir.Q5_K: _q5_k,
    ir.Q6_K: _q6_k,
}
