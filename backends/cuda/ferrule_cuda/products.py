"""Chooses the kernel and the variant for each matrix product, and for what is fused with it."""

from __future__ import annotations

from ferrule import ir
from ferrule.ir import Tensor
from ferrule.kernelkit import Lowering, Rule
from ferrule.kernelkit.product_rules import rules_for_products
from ferrule.kernelkit.products import Product
from ferrule.kernelkit.variants import Variant
from ferrule_cuda.features import Features
from ferrule_cuda.source import tuned
from ferrule_cuda.variants import LEAN_TYPES, VARIANTS, number

_TYPICAL_PROMPT = 256
"""A plan for many tokens also runs fewer, so tiles are sized to fill the device with this many."""


def product_rules(features: Features) -> dict[str, Rule]:
    return rules_for_products(features, _matvec, _tiled, _suits_matvec)


def _roomy_variant(product: Product) -> Variant | None:
    """The first whose shared memory holds the rounded tokens, and that has tokens to fill it. A
    token's bits are the same in all."""
    rounded = any(w.dtype.quantized for w in product.matrices)
    for variant in VARIANTS["matvec"]:
        fits = not rounded or product.x.width <= 32 * variant.constants["GROUPS"]
        if fits and variant.constants["TOKENS"] <= (1 if product.ids else product.tokens.limit):
            return variant
    return None


def _suits_matvec(product: Product, features: Features) -> bool:
    return _roomy_variant(product) is not None


def _matvec(kit: Lowering, product: Product, features: Features) -> None:
    """Each block rounds the tokens for itself, so there are only as many as can run at once."""
    variant, pairs = _roomy_variant(product), product.row_tiles(number("matvec", "ROWS"))
    assert variant
    warps = variant.threads // 32
    turns = -(-pairs * product.chosen // (warps * variant.min_blocks * features.multiprocessors))
    blocks = -(-pairs // (warps * turns))
    kit.launch(
        tuned("matvec"),
        product.tokens.tiles(variant.constants["TOKENS"]) * blocks,
        threads=variant.threads,
        blocks=blocks,
        **variant.constants,
        **product.arguments(),
    )


def _kind(kit: Lowering, w: Tensor, features: Features) -> str:
    """A Q8_0 or Q4_0 state keeps its file layout, which only the kernel for floats reads."""
    if kit.values(w).planes:
        if w.dtype.group == 16:
            return "SIDED_SHIFTED" if w.dtype.has_minimum else "SIDED"
        return "SHIFTED" if w.dtype.has_minimum else "SCALED"
    return "HALVES" if w.dtype is ir.F16 and features.tensor_cores else "FLOATS"


def _tiled(kit: Lowering, product: Product, features: Features) -> None:
    tokens, per_row = number("tiled", "TILE_TOKENS"), number("tiled", "THREADS_PER_ROW")
    batches = max(-(-min(product.tokens.limit, _TYPICAL_PROMPT) // tokens), product.experts)
    product = product.grouped(kit, tokens)
    operands = product.operands(kit)
    for w, rows, given in product.one_by_one(kit):
        kind = _kind(kit, w, features)
        x, scales = operands(
            "floats" if kind == "FLOATS" else "halves" if kind == "HALVES" else "codes"
        )
        cores = features.tensor_cores and kind != "FLOATS"
        form = {"KIND": number("tiled", kind), "CORES": int(cores)}
        forms = [form | {"LEAN": lean} for lean in range(1 + (w.dtype in LEAN_TYPES))]
        fitting = [variant for variant in VARIANTS["tiled"] if variant.constants in forms]
        sizes = [variant.threads for variant in fitting]
        busy = batches * rows * per_row >= max(sizes) * features.multiprocessors
        threads = max(sizes) if busy else min(sizes)
        kit.launch(
            tuned("tiled"),
            product.spans(tokens) * -(-rows * per_row // threads),
            threads=threads,
            x=x,
            scales=scales,
            **given,
            **next(variant for variant in fitting if variant.threads == threads).constants,
        )
