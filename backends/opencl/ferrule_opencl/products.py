"""Chooses the kernel and its form for each matrix product, and for what is fused with it."""

from __future__ import annotations

from ferrule.ir import Tensor
from ferrule.kernelkit import Lowering, Rule
from ferrule.kernelkit.product_rules import rules_for_products
from ferrule.kernelkit.products import BEYOND_HALVES, Form, Product
from ferrule_opencl.features import Features
from ferrule_opencl.source import number, tuned

_MOST_LANES = 64


def product_rules(features: Features) -> dict[str, Rule]:
    return rules_for_products(features, _matvec, _tiled)


def _lanes(w: Tensor, threads: int) -> int:
    """The widest team whose lanes each have two pieces of a row, so that joining them is cheap. A
    gate needs two teams in a work group."""
    pieces = -(-w.width // (32 if w.dtype.quantized else 8))
    return min(max(1 << pieces.bit_length() >> 2, 4), _MOST_LANES, threads // 2)


def _matvec(kit: Lowering, product: Product, features: Features) -> None:
    batch, lanes = product.batch(kit, 4), _lanes(product.matrices[0], kit.threads)
    rows = kit.threads // lanes // (2 if product.gate else 1) * number("matvec.cl", "ROWS")
    kit.launch(
        tuned("matvec"),
        product.tokens.tiles(batch) * product.row_tiles(rows),
        TOKENS=batch,
        RAGGED=product.ragged,
        lanes=lanes,
        **product.arguments(),
    )


def _form(kit: Lowering, w: Tensor, features: Features) -> Form:
    """A state's codes are not in planes."""
    if features.dots and kit.values(w).planes:
        return "codes"
    return "halves" if features.halves and w.dtype not in BEYOND_HALVES else "floats"


def _tiled(kit: Lowering, product: Product, features: Features) -> None:
    tokens = number("tiles.h", "TILE_TOKENS")
    product = product.grouped(kit, tokens)
    tile_rows = kit.threads // number("tiles.h", "THREADS_PER_ROW")
    operands = product.operands(kit)
    for w, rows, given in product.one_by_one(kit):
        form = _form(kit, w, features)
        x, factors = operands(form)
        constants = {"RAGGED": product.ragged, "HALVES": form == "halves"}
        kit.launch(
            tuned("tiled_dots" if form == "codes" else "tiled"),
            product.spans(tokens) * -(-rows // tile_rows),
            x=x,
            factors=factors,
            **given,
            **({} if form == "codes" else constants),
        )
