"""The rules for attention among the tokens of a batch, and for its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.ir import F32, Node, Tensor
from ferrule.kernelkit.blocks import Tile, add_parts
from ferrule.kernelkit.kernel import PORTABLE, read_defines
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering

_DOT_TEAM = 8


def lower_span_attention(kit: Lowering, node: Node) -> None:
    _attend(kit, node.inputs, node.outputs[0], node.attrs["scale"])


def lower_span_gradient(kit: Lowering, node: Node) -> None:
    """It attends again, since the op is given neither the result nor the sums of weights."""
    (dy, q, k, v, *_), tile = node.inputs, Tile.of(kit)
    y, rows = kit.temporary(dy.shape, F32), Size.of(*q.shape[:2])
    shared = _attend(kit, node.inputs[1:], y, node.attrs["scale"])
    shared["means"] = means = kit.scratch(4 * rows.limit)
    dots: dict[str, Argument] = {"width": y.width, "batch": 1, "rows": Size(1), "count": rows}
    teams = rows.tiles(kit.threads // _DOT_TEAM)
    kit.launch("product", teams, x=dy, w=y, y=means, team=_DOT_TEAM, **dots)

    code, heads = read_defines(PORTABLE / "span_attention.c"), q.type.bounds[1]
    sides = [
        ("OF_QUERIES", (q, dy), (k, v), k),
        ("OF_KEYS", (k, v), (q, dy), q),
        ("OF_VALUES", (k, v), (q, dy), dy),
    ]
    sums = []
    for (wanted, own, other, mixed), result in zip(sides, node.outputs, strict=True):
        sharers = heads // result.type.bounds[1]
        parts = kit.scratch(sharers * result.type.nbytes) if sharers > 1 else kit.view(result)
        kit.launch(
            "span_gradient",
            _groups(tile, q, result.width),
            own_scored=own[0],
            own_valued=own[1],
            other_scored=other[0],
            other_valued=other[1],
            mixed=mixed,
            y=parts,
            wanted=code[wanted],
            **shared,
        )
        if sharers > 1:
            sums.append((parts, result, sharers))
    for parts, result, sharers in sums:  # Last, so that no barrier parts the three launches.
        add_parts(kit, parts, result, sharers, result.width)


def _groups(tile: Tile, q: Tensor, width: int) -> Size:
    return Size.of(q.shape[0]).tiles(tile.rows) * (q.type.bounds[1] * tile.across(width))


def _attend(
    kit: Lowering, inputs: Sequence[Tensor], y: Tensor, scale: float
) -> dict[str, Argument]:
    """Gives the arguments that the gradient's kernel takes too."""
    (q, k, v, _, firsts, ends, *sinks), tile = inputs, Tile.of(kit)
    tokens, heads = Size.of(q.shape[0]), q.type.bounds[1]
    reaches = kit.scratch(8 * tile.across(tokens.limit))
    spans: dict[str, Argument] = {"firsts": firsts, "ends": ends, "reaches": reaches}
    kit.launch("span_reaches", tokens.tiles(tile.columns * kit.threads), tokens=tokens, **spans)
    shared: dict[str, Argument] = spans | {
        "threads": tile.threads,
        "tallies": kit.scratch(8 * heads * tokens.limit),
        "heads": heads,
        "sharers": heads // k.type.bounds[1],
        "key_width": k.width,
        "value_width": v.width,
        "scale": scale,
        "tokens": tokens,
    }
    sunk: dict[str, Argument] = {"sinks": sinks[0] if sinks else q, "sunk": len(sinks)}
    kit.launch("span_attention", _groups(tile, q, v.width), q=q, k=k, v=v, y=y, **sunk, **shared)
    return shared
