"""Chooses the kernel for each matrix product, and for what is fused with it."""

from __future__ import annotations

from ferrule.kernelkit import Lowering, Rule
from ferrule.kernelkit.product_rules import rules_for_products
from ferrule.kernelkit.products import Product
from ferrule_sycl.limits import Limits
from ferrule_sycl.source import kernels, number


def product_rules(limits: Limits) -> dict[str, Rule]:
    return rules_for_products(limits, _matvec, _tiled, _suits_matvec)


def _board_words(product: Product, tokens: int, limits: Limits) -> int:
    groups = product.x.width // 32 * any(w.dtype.quantized for w in product.matrices)
    return tokens * (number("matvec.cpp", "GROUP_WORDS") * groups + limits.sub_groups)


def _suits_matvec(product: Product, limits: Limits) -> bool:
    return 4 * _board_words(product, 1, limits) <= limits.local_bytes


def _matvec(kit: Lowering, product: Product, limits: Limits) -> None:
    """Each work group rounds the tokens for itself, so there are only as many as can run at once.
    Several tokens share the reading of the weights, while two work groups' worth fit."""
    several = product.tokens.limit > 1 and not product.ids
    tokens = number("matvec.cpp", "MOST_TOKENS") if several else 1
    while tokens > 1 and 2 * 4 * _board_words(product, tokens, limits) > limits.local_bytes:
        tokens //= 2
    pairs = product.row_tiles(number("matvec.cpp", "ROWS"))
    turns = max(-(-pairs * product.chosen // limits.resident), 1)
    sharers = -(-pairs // (limits.sub_groups * turns))
    kit.launch(
        kernels()["matvec"],
        product.tokens.tiles(tokens) * sharers,
        TOKENS=tokens,
        RAGGED=product.ragged,
        DOTS=limits.gpu,
        board_words=_board_words(product, tokens, limits),
        sharers=sharers,
        **product.arguments(),
    )


def _tiled(kit: Lowering, product: Product, limits: Limits) -> None:
    tokens = number("tiled.cpp", "OWN_TOKENS") * limits.sub_groups
    product = product.grouped(kit, tokens)
    operands = product.operands(kit)
    for w, rows, given in product.one_by_one(kit):
        x, scales = operands("codes" if kit.values(w).planes else "floats")
        kit.launch(
            kernels()["tiled"],
            product.spans(tokens) * -(-rows // number("tiled.cpp", "TILE_ROWS")),
            x=x,
            scales=scales,
            RAGGED=product.ragged,
            DOTS=limits.gpu,
            board_words=number("tiled.cpp", "BOARD_WORDS"),
            **given,
        )
