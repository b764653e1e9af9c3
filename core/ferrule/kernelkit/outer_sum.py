"""The rule for a weight's gradient."""

from __future__ import annotations

from ferrule.ir import Node
from ferrule.kernelkit.blocks import Tile, add_parts
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Lowering

_BUSY_GROUPS = 512
_SHORTEST_PART = 64


def lower_outer_sum(kit: Lowering, node: Node) -> None:
    (a, b), (y,), tile = node.inputs, node.outputs, Tile.of(kit)
    tokens, tiles = Size.of(*a.shape[:-1]), -(-a.width // tile.rows) * tile.across(b.width)
    parts = max(min(_BUSY_GROUPS // tiles, tokens.limit // _SHORTEST_PART), 1)
    sums = kit.scratch(parts * y.type.nbytes) if parts > 1 else kit.view(y)
    kit.launch(
        "outer_parts",
        Size(parts * tiles),
        threads=tile.threads,
        a=a,
        b=b,
        y=sums,
        height=a.width,
        width=b.width,
        parts=parts,
        length=-(-tokens.limit // parts),
        tokens=tokens,
    )
    if parts > 1:
        add_parts(kit, sums, y, parts, a.width * b.width)
