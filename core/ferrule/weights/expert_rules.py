"""Rules for the ways that experts are stored. GGUF has one stack of them for each role."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ferrule.ir.dtypes import MXFP4, Array
from ferrule.weights.pieces import Piece, SourceTensor, flat_bytes
from ferrule.weights.rules import Either, Parameter, Rule
from ferrule.weights.shelf import BYTES, Shelf


@dataclass(frozen=True)
class PerExpert:
    """A tensor for each expert, whose number goes in the braces of `source`."""

    source: str
    target: str
    shape: tuple[int, int, int]

    def found(self, shelf: Shelf) -> bool:
        return shelf.has(self.source.format(0))

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        names = map(self.source.format, range(self.shape[0]))
        pieces = [Piece.of(shelf.take(name, self.shape[1:])) for name in names]
        yield shelf.give(self.target, self.shape, pieces)


def experts(
    count: int,
    hidden: int,
    width: int,
    *,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    fused: bool = False,
) -> Rule:
    """Those under `experts.`, stacked or one by one under `names`. With `fused`, a stack that has
    both gates and ups stays whole and mapped, which llama.cpp allows in some architectures."""
    inward, outward = (count, hidden, width), (count, width, hidden)
    both, shape = "experts.gate_up_proj", (count, 2 * hidden, width)
    halves = [
        Parameter(both, "ffn_gate_exps.weight", shape, lambda x: [x[:, :hidden]], becomes=inward),
        Parameter(both, "ffn_up_exps.weight", shape, lambda x: [x[:, hidden:]], becomes=inward),
    ]
    stacked = [
        *([Parameter(both, "ffn_gate_up_exps.weight", shape)] if fused else halves),
        Parameter("experts.down_proj", "ffn_down_exps.weight", outward),
    ]
    gate, up, down = (f"experts.{{}}.{name}.weight" for name in names)
    one_by_one = [
        PerExpert(gate, "ffn_gate_exps.weight", inward),
        PerExpert(up, "ffn_up_exps.weight", inward),
        PerExpert(down, "ffn_down_exps.weight", outward),
    ]
    return Either(stacked, one_by_one)


@dataclass(frozen=True)
class Mxfp4:
    """A stack with its codes in `_blocks` and its exponents in `_scales`. It keeps its bits."""

    source: str
    target: str
    shape: tuple[int, int, int]
    rows: slice
    """Those of each matrix that go to the target."""

    def found(self, shelf: Shelf) -> bool:
        return shelf.has(f"{self.source}_blocks") or shelf.has(f"{self.source}_scales")

    def apply(self, shelf: Shelf) -> Iterator[SourceTensor]:
        count, rows, columns = self.shape
        grid, half = (count, rows, -(-columns // MXFP4.block)), MXFP4.block // 2
        codes = shelf.take(f"{self.source}_blocks", (*grid, half), [BYTES])
        scales = shelf.take(f"{self.source}_scales", grid, [BYTES])
        whole = codes.data.view(f"V{half}").reshape(grid), scales.data.reshape(grid)
        views = tuple(view[:, self.rows] for view in whole)
        shape = count, views[0].shape[1], grid[-1] * MXFP4.block
        yield shelf.give(self.target, shape, [Piece(MXFP4, (codes, scales), views, _repack)])


def _repack(codes: Array, scales: Array) -> Array:
    """The source has neighbours in a byte. GGUF has the exponent, then values 16 apart in one."""
    pairs = flat_bytes(codes).reshape(-1, 16)
    first, last = pairs[:, :8], pairs[:, 8:]
    blocks = np.empty((len(pairs), MXFP4.block_bytes), np.uint8)
    blocks[:, 0] = scales.reshape(-1)
    blocks[:, 1::2] = first & 0x0F | last << 4
    blocks[:, 2::2] = first >> 4 | last & 0xF0
    return blocks.reshape(-1)
