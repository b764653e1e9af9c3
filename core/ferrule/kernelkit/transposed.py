"""The rules for the products with a transposed matrix, which gradients are made of."""

from __future__ import annotations

from collections.abc import Callable

from ferrule.ir import F16, F32, Node
from ferrule.kernelkit.blocks import Tile
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.layouts import GROUP
from ferrule.kernelkit.lowering import Lowering
from ferrule.kernelkit.products import BEYOND_HALVES, Product

SLICE_BYTES = 64 << 20
"""The most that decoded weights take. Only a vocabulary's matrix, or a large model's, needs more
than one slice."""


def lower_in_tiles(kit: Lowering, node: Node) -> None:
    """`matmul_transposed` or `expert_transposed`, in f32, straight from the stored weights."""
    (x, *ids, w), (y,), tile = node.inputs, node.outputs, Tile.of(kit)
    product = Product(x, [(w, y)], ids=ids[0] if ids else None).grouped(kit, tile.rows)
    kit.launch(
        "transposed_tiles",
        product.spans(tile.rows) * tile.across(w.width),
        threads=tile.threads,
        x=x,
        w=w,
        y=y,
        sources=product.sources or x,
        rows=x.width,
        **product.tiling() | {"width": w.width},
    )


def lower_in_slices(lower: Callable[[Lowering, Product], None], kit: Lowering, node: Node) -> None:
    """`matmul_transposed` by a backend's own product, on slices of w's rows that are decoded and
    turned. That costs one pass over the weights, and every token then runs on the matrix cores."""
    (x, w), (y,) = node.inputs, node.outputs
    if w.dtype in BEYOND_HALVES:
        lower_in_tiles(kit, node)
        return
    groups = -(-x.width // GROUP)
    slices = -(-groups // max(SLICE_BYTES // (2 * GROUP * w.width), 1))
    length = -(-groups // slices) * GROUP
    halves = kit.temporary((w.width, length), F16)
    part = x if length == x.width else kit.temporary((*x.shape[:-1], length), F32)
    # The sum so far goes to and fro, and ends in y.
    sums, so_far = (y, kit.temporary(y.shape, F32) if slices > 1 else y), None
    for index in range(slices):
        where, target = {"first": index * length, "length": length}, sums[(slices - 1 - index) % 2]
        count, shape = Size(-(-w.width // GROUP) * 2 * length), {"rows": x.width, "width": w.width}
        kit.each("turn_to_halves", count, w=w, halves=halves, **shape, **where)
        if part is not x:
            kit.each("pad_columns", Size.of(*part.shape), x=x, y=part, width=x.width, **where)
        lower(kit, Product(part, [(halves, target)], residual=so_far))
        so_far = target
