"""Chooses the kernel and its form for each matrix product, and for what is fused with it."""

from __future__ import annotations

from typing import Literal

from ferrule import ir
from ferrule.ir import Tensor
from ferrule.kernelkit import Lowering, Product, Rule, View, rules_for_products
from ferrule_opencl.features import Features
from ferrule_opencl.source import number, tuned

_MOST_LANES = 64


def product_rules(features: Features, deterministic: bool) -> dict[str, Rule]:
    def lower(kit: Lowering, product: Product) -> None:
        if deterministic or product.few:
            # One program for every batch is what makes a row's bits the same in all of them.
            batch = 4 if (deterministic or product.tokens.limit > 1) and not product.ids else 1
            for some in product.in_threes():
                _matvec(kit, some, batch)
        else:
            _tiled(kit, product, features)

    return rules_for_products(lower)


def _lanes(w: Tensor, threads: int) -> int:
    """The widest team whose lanes each have two pieces of a row, so that joining them is cheap. A
    gate needs two teams in a work group."""
    pieces = -(-w.width // (32 if w.dtype.quantized else 8))
    return min(max(1 << pieces.bit_length() >> 2, 4), _MOST_LANES, threads // 2)


def _matvec(kit: Lowering, product: Product, batch: int) -> None:
    lanes = _lanes(product.matrices[0], kit.threads)
    rows = kit.threads // lanes // (2 if product.gate else 1) * number("matvec.cl", "ROWS")
    tiles = sum(-(-height // rows) for height in product.heights)
    kit.launch(
        tuned("matvec"),
        product.tokens.tiles(batch) * tiles,
        TOKENS=batch,
        RAGGED=product.x.width % 8 != 0,
        lanes=lanes,
        **product.arguments(),
    )


def _form(kit: Lowering, w: Tensor, features: Features) -> Literal["floats", "halves", "codes"]:
    """Halves cannot hold every f32, bf16 or MXFP4 weight, and a state's codes are not in planes."""
    if features.dots and kit.values(w).planes:
        return "codes"
    narrow = w.dtype not in (ir.F32, ir.BF16, ir.MXFP4)
    return "halves" if features.halves and narrow else "floats"


def _tiled(kit: Lowering, product: Product, features: Features) -> None:
    width, tokens = product.x.width, number("tiles.h", "TILE_TOKENS")
    product = product.grouped(kit, tokens)
    tile_rows = kit.threads // number("tiles.h", "THREADS_PER_ROW")
    operands = product.operands(kit)

    def multiply(w: Tensor, y: Tensor | View, ending: int, other: Tensor | View) -> None:
        form, rows = _form(kit, w, features), w.type.bounds[-2]
        x, factors = operands(form)
        constants = {"RAGGED": width % 8 != 0, "HALVES": form == "halves"}
        kit.launch(
            tuned("tiled_dots" if form == "codes" else "tiled"),
            product.spans(tokens) * -(-rows // tile_rows),
            x=x,
            factors=factors,
            other=other,
            w=w,
            y=y,
            ending=ending,
            rows=rows,
            **product.tiling(),
            **({} if form == "codes" else constants),
        )

    product.one_by_one(kit, multiply)
