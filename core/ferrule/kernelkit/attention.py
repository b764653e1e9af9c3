"""What every backend's rule for attention needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from ferrule.ir import Node, Tensor
from ferrule.kernelkit.launch import Size
from ferrule.kernelkit.lowering import Argument, Lowering, Rule
from ferrule.plugin import FEW_TOKENS

Features = TypeVar("Features")


@dataclass(frozen=True)
class Split:
    tokens: int
    """The most that it takes."""
    room: int
    """How many parts of each query head the scratch holds."""
    arguments: dict[str, Argument]
    """The scratch, and what `split_count` and `join_splits` take."""

    @property
    def parts(self) -> int:
        """The most that a run may have, for each query head."""
        return max(self.room, self.tokens)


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
    """The tensors, and all that `READ_PAGING` and `with_sink` take, by their parameters' names."""
    only_lone: bool = False
    """Whether tiles take the prompts, which leaves only lone tokens to be split."""

    def split(self, kit: Lowering, *, most: int, busy: int, fixed: int) -> Split:
        """Cuts each token's keys in up to `most` parts, until there are `busy` parts in all. A
        deterministic device always has `fixed`, so that no sum depends on its batch."""
        leading = self.sequences if self.only_lone else self.tokens
        tokens = min(self.tokens.limit, leading.limit)
        most = fixed if kit.deterministic else most
        room = most * tokens if kit.deterministic else max(min(busy, most * tokens), 1)
        heads = self.kv_heads * self.group
        arguments: dict[str, Argument] = {
            "parts": kit.scratch(4 * room * heads * self.y.width),
            "tallies": kit.scratch(8 * room * heads),
            "room": room,
            "most_splits": most,
            "leading": leading,
        }
        return Split(tokens, room, arguments)

    def join(self, kit: Lowering, split: Split) -> None:
        """Makes `y` from the parts, wherever there is more than one."""
        _, heads, width = self.y.type.bounds
        shape: dict[str, Argument] = {"heads": heads, "width": width}
        shape |= {name: self.arguments[name] for name in ("tokens", "sinks", "sink_count")}
        if split.room > 1:
            groups = Size(min(split.room, split.tokens) * heads)
            kit.launch("join_splits", groups, y=self.y, **split.arguments, **shape)


def rules_for_attention(
    features: Features,
    by_splits: Callable[[Lowering, Attention, Features], None],
    by_tiles: Callable[[Lowering, Attention, Features], None],
    suits_tiles: Callable[[Lowering, Attention, Features], bool] = lambda *_: True,
) -> dict[str, Rule]:
    """From a backend's two kernels: one that takes any token, and a faster one for prompts."""

    def lower(kit: Lowering, node: Node) -> None:
        job = _read(node)
        many = job.tokens.limit > FEW_TOKENS and not kit.deterministic
        job = replace(job, only_lone=many and suits_tiles(kit, job, features))
        by_splits(kit, job, features)
        if job.only_lone:
            by_tiles(kit, job, features)

    return dict.fromkeys(("attention", "sink_attention"), Rule(lower, ("scale", "window")))


def _read(node: Node) -> Attention:
    names = "q", "sequences", "positions", "ends", "page_table", "keys", "values"
    (q, _, _, _, table, keys, values, *sinks), (y,) = node.inputs, node.outputs
    _, kv_heads, page_size, _ = keys.type.bounds
    tokens, group = Size.of(q.shape[0]), q.type.bounds[1] // kv_heads
    sequences, most_keys = Size.of(table.shape[0]), table.width * page_size
    arguments: dict[str, Argument] = {
        **dict(zip(names, node.inputs, strict=False)),
        "y": y,
        "sinks": sinks[0] if sinks else q,
        "sink_count": sinks[0].width if sinks else 0,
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
