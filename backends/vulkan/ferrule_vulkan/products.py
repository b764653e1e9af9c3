"""Chooses the shader and the tiles for each matrix product, and for what is fused with it."""

from __future__ import annotations

from ferrule import ir
from ferrule.ir import Tensor
from ferrule.kernelkit import Lowering, Rule
from ferrule.kernelkit.lowering import Argument
from ferrule.kernelkit.product_rules import rules_for_products
from ferrule.kernelkit.products import Product
from ferrule_vulkan.features import Features
from ferrule_vulkan.glsl import number, tuned

_THREADS = 256
_BUSY_GROUPS = 256
"""Work groups that fill a large GPU. A product takes smaller tiles to reach this many."""
_TILES = (128, 64), (64, 64), (64, 32)
"""Rows and tokens."""
_SHORT_PROMPT = 96
"""A plan for many tokens also runs few, which need smaller tiles to fill the device."""


def product_rules(features: Features) -> dict[str, Rule]:
    return rules_for_products(features, _matvec, _tiled)


def _lanes(w: Tensor, most: int) -> int:
    """The widest team that leaves under a fifth of its lanes idle, over the steps of one row."""
    pieces = -(-w.width // (32 if w.dtype.quantized else 8))
    teams = (lanes for lanes in (32, 16, 8) if lanes <= most)
    return next((lanes for lanes in teams if -pieces % lanes * 4 < pieces), 4)


def _matvec(kit: Lowering, product: Product, features: Features) -> None:
    batch, heights = product.batch(kit, 4), product.heights
    lanes = _lanes(product.matrices[0], features.subgroup or 32)
    teams = _THREADS // lanes
    every_row = sum(heights) * product.chosen
    rows = next((rows for rows in (4, 2) if every_row >= _BUSY_GROUPS * teams * rows), 1)
    kit.launch(
        tuned("matvec"),
        product.tokens.tiles(batch) * product.row_tiles(teams * rows),
        threads=_THREADS,
        x=product.x,
        MATRICES=len(heights),
        NORMED=product.gain is not None,
        ENDING=product.ending,
        TOKENS=batch,
        ROWS=rows,
        LANES=lanes,
        CHUNK=512 if batch == 1 else 256,
        eps=product.eps,
        RAGGED=product.ragged,
        width=product.x.width,
        tokens=product.tokens,
        **product.slots(),
    )


def _tiled(kit: Lowering, product: Product, features: Features) -> None:
    """Halves cannot hold every f32 or bf16 weight, so those stay off the matrix cores."""
    limit = product.tokens.limit
    short = min(_SHORT_PROMPT, limit)
    product = product.grouped(kit, _expert_tile(product)[1])
    given: dict[str, Argument] = {"RAGGED": product.ragged}
    if features.cores and all(w.dtype not in (ir.F32, ir.BF16) for w in product.matrices):
        kernel, threads = tuned("tiled_cores"), number("tiled_cores", "WORKERS") * features.subgroup
        given["halves"], given["factors"] = product.halved(kit)
        given["M"], given["N"], given["K"] = features.cores
    else:
        kernel, threads = tuned("tiled"), number("tiled", "SIDE") ** 2
        given["x"] = product.normed(kit)
    for _, height, own in product.one_by_one(kit):
        alike = product.ids or _tile(height, short) == _tile(height, limit)
        for fewest, most in [(1, limit)] if alike else [(1, short), (short + 1, limit)]:
            rows, tokens = _expert_tile(product) if product.ids else _tile(height, most)
            groups = product.spans(tokens) * -(-height // rows)
            tile = {"TILE_ROWS": rows, "TILE_TOKENS": tokens, "fewest": fewest, "most": most}
            kit.launch(kernel, groups, threads=threads, **own, **tile, **given)


def _expert_tile(product: Product) -> tuple[int, int]:
    """A longer tile pays only if an expert's even share of the tokens overflows a short one."""
    return _TILES[0 if product.tokens.limit > product.experts * _TILES[-1][1] else -1]


def _tile(height: int, count: int) -> tuple[int, int]:
    busy = (t for t in _TILES if -(-height // t[0]) * -(-count // t[1]) >= _BUSY_GROUPS)
    return next(busy, _TILES[-1])
