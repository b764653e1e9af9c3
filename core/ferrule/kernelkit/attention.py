"""What every backend's rule for attention needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ferrule.ir import Node, Tensor
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering, Rule


@dataclass(frozen=True)
class Attention:
    keys: Tensor
    values: Tensor
    y: Tensor
    tokens: Size
    sequences: Size
    kv_heads: int
    group: int
    """The query heads of each KV head."""
    most_keys: int
    arguments: dict[str, Argument]
    """The tensors, and all that `READ_PAGING` in `paging.h` takes, by their parameters' names."""

    def split(self, kit: Lowering, room: int, most: int) -> dict[str, Argument]:
        """Scratch for the parts of `room` tokens, as `split_count` and `join_splits` take it."""
        heads = self.kv_heads * self.group
        return {
            "parts": kit.scratch(4 * room * heads * self.y.width),
            "tallies": kit.scratch(8 * room * heads),
            "room": room,
            "most_splits": most,
        }

    def join(self, kit: Lowering, split: Mapping[str, Argument], tokens: int) -> None:
        """Launches `join_splits` for at most that many tokens. `split` also has `leading`."""
        _, heads, width = self.y.type.bounds
        shape: dict[str, Argument] = {"heads": heads, "width": width, "tokens": self.tokens}
        kit.launch("join_splits", Size(tokens * heads), y=self.y, **split, **shape)


def rules_for_attention(lower: Callable[[Lowering, Attention], None]) -> dict[str, Rule]:
    return {"attention": Rule(lambda kit, node: lower(kit, _read(node)), ("scale", "window"))}


def _read(node: Node) -> Attention:
    names = "q", "sequences", "positions", "ends", "page_table", "keys", "values"
    (q, *_, table, keys, values), (y,) = node.inputs, node.outputs
    _, kv_heads, page_size, _ = keys.type.bounds
    tokens, group = Size.of(q.shape[0]), q.type.bounds[1] // kv_heads
    sequences, most_keys = Size.of(table.shape[0]), table.width * page_size
    arguments: dict[str, Argument] = {
        **dict(zip(names, node.inputs, strict=True)),
        "y": y,
        "KEY_WIDTH": keys.width,
        "VALUE_WIDTH": values.width,
        "PAGE_SIZE": page_size,
        "kv_heads": kv_heads,
        "group": group,
        "table_width": table.width,
        "window": min(node.attrs["window"], 2**31 - 1),
        "scale": node.attrs["scale"],
        "tokens": tokens,
        "sequence_count": sequences,
        "pages": Size.of(keys.shape[0]),
    }
    return Attention(keys, values, y, tokens, sequences, kv_heads, group, most_keys, arguments)
