"""The host's side of `blocks.h`: the tiles of the kernels that gradients use."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Tensor
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size, View
from ferrule.kernelkit.lowering import Lowering


@dataclass(frozen=True)
class Tile:
    threads: int
    rows: int
    columns: int

    @classmethod
    def of(cls, kit: Lowering) -> Tile:
        number = read_defines(PORTABLE / "blocks.h")
        threads = min(kit.threads, number["MOST_THREADS"])
        return cls(threads, threads // number["ABREAST"] * number["OWN_ROWS"], number["BROAD"])

    def across(self, width: int) -> int:
        return -(-width // self.columns)


def add_parts(kit: Lowering, parts: View, y: Tensor, terms: int, inner: int) -> None:
    """From [outer, terms, inner] to y[outer, inner], in the order of the terms."""
    add = read_defines(PORTABLE / "arithmetic.h")["ADD"]
    kit.each(
        "reduce", Size.of(*y.shape), x=parts, y=y, op=add, team=1, terms=Size(terms), inner=inner
    )
