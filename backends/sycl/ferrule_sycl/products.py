"""Chooses the kernel for each matrix product, and for what is fused with it."""

from __future__ import annotations

from ferrule.ir import Tensor
from ferrule.kernelkit import Lowering, Product, Rule, View, rules_for_products
from ferrule_sycl.limits import Limits
from ferrule_sycl.source import kernels, number


def product_rules(limits: Limits, deterministic: bool) -> dict[str, Rule]:
    """A token's bits are the same in every form of one kernel, but differ between the two."""

    def lower(kit: Lowering, product: Product) -> None:
        few = deterministic or product.few
        if few and 4 * _board_words(product, 1, limits) <= limits.local_bytes:
            for some in product.in_threes():
                _matvec(kit, some, limits)
        else:
            _tiled(kit, product, limits)

    return rules_for_products(lower)


def _board_words(product: Product, tokens: int, limits: Limits) -> int:
    groups = product.x.width // 32 * any(w.dtype.quantized for w in product.matrices)
    return tokens * (number("matvec.cpp", "GROUP_WORDS") * groups + limits.sub_groups)


def _matvec(kit: Lowering, product: Product, limits: Limits) -> None:
    """Each work group rounds the tokens for itself, so there are only as many as can run at once.
    Several tokens share the reading of the weights, while two work groups' worth fit."""
    several = product.tokens.limit > 1 and not product.ids
    tokens = number("matvec.cpp", "MOST_TOKENS") if several else 1
    while tokens > 1 and 2 * 4 * _board_words(product, tokens, limits) > limits.local_bytes:
        tokens //= 2
    rows = number("matvec.cpp", "ROWS")
    pairs = sum(-(-height // rows) for height in product.heights)
    turns = max(-(-pairs * product.chosen // limits.resident), 1)
    sharers = -(-pairs // (limits.sub_groups * turns))
    kit.launch(
        kernels()["matvec"],
        product.tokens.tiles(tokens) * sharers,
        TOKENS=tokens,
        RAGGED=product.x.width % 8 != 0,
        DOTS=limits.gpu,
        board_words=_board_words(product, tokens, limits),
        sharers=sharers,
        **product.arguments(),
    )


def _tiled(kit: Lowering, product: Product, limits: Limits) -> None:
    tokens = number("tiled.cpp", "OWN_TOKENS") * limits.sub_groups
    product = product.grouped(kit, tokens)
    operands = product.operands(kit)

    def multiply(w: Tensor, y: Tensor | View, ending: int, other: Tensor | View) -> None:
        x, scales = operands("codes" if kit.values(w).planes else "floats")
        rows = w.type.bounds[-2]
        kit.launch(
            kernels()["tiled"],
            product.spans(tokens) * -(-rows // number("tiled.cpp", "TILE_ROWS")),
            x=x,
            scales=scales,
            other=other,
            w=w,
            y=y,
            RAGGED=product.x.width % 8 != 0,
            DOTS=limits.gpu,
            board_words=number("tiled.cpp", "BOARD_WORDS"),
            ending=ending,
            rows=rows,
            **product.tiling(),
        )

    product.one_by_one(kit, multiply)
