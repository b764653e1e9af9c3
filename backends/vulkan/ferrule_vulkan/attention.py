"""Chooses the shaders for attention, and shares it out: by token, by head and by keys."""

from __future__ import annotations

from ferrule import ir
from ferrule.ir import Node
from ferrule.kernelkit import Argument, Lowering, Rule, Size, read_defines
from ferrule_vulkan.features import Features
from ferrule_vulkan.glsl import SHADERS, tuned

_THREADS = 128
_BUSY_TEAMS = 1024
"""Teams that keep a large GPU's memory busy. Keys are split until there are this many."""
_FIXED_SPLITS = 8
_REGISTER_PIECES = 8
"""How many runs of eight floats a thread may hold, of queries and of sums together."""
_FEW_TOKENS = 16
_WIDEST_ON_CORES = 128
"""A wider head's queries and sums would not stay in registers."""


def attention_rules(features: Features, deterministic: bool) -> dict[str, Rule]:
    def lower(kit: Lowering, node: Node) -> None:
        on_cores = not deterministic and _suits_cores(node, features)
        _by_teams(kit, node, features, deterministic, only_lone=on_cores)
        if on_cores:
            _by_tiles(kit, node, features)

    return {"attention": Rule(lower, ("scale", "window"))}


def _heads(node: Node) -> tuple[int, int]:
    """The KV heads, and the query heads of each."""
    q, *_, keys, _ = node.inputs
    return keys.type.bounds[1], q.type.bounds[1] // keys.type.bounds[1]


def _arguments(node: Node) -> dict[str, Argument]:
    names = "q", "sequences", "positions", "ends", "page_table", "keys", "values"
    q, *_, table, keys, values = node.inputs
    return {
        **dict(zip(names, node.inputs, strict=True)),
        **dict(zip(("kv_heads", "group"), _heads(node), strict=True)),
        "y": node.outputs[0],
        "KEY_WIDTH": keys.width,
        "VALUE_WIDTH": values.width,
        "PAGE_SIZE": keys.type.bounds[2],
        "table_width": table.width,
        "window": min(node.attrs["window"], 2**31 - 1),
        "scale": node.attrs["scale"],
        "tokens": Size.of(q.shape[0]),
        "sequence_count": Size.of(table.shape[0]),
        "pages": Size.of(keys.shape[0]),
    }


def _suits_cores(node: Node, features: Features) -> bool:
    q, *_, keys, values = node.inputs
    return (
        features.cores is not None
        and features.subgroup // features.cores[0] in (1, 2, 4)
        and q.type.bounds[0] > _FEW_TOKENS
        and all(
            pool.dtype is not ir.F32 and pool.width % 16 == 0 and pool.width <= _WIDEST_ON_CORES
            for pool in (keys, values)
        )
    )


def _by_tiles(kit: Lowering, node: Node, features: Features) -> None:
    assert features.cores
    kv_heads, group = _heads(node)
    groups = Size.of(node.inputs[0].shape[0], group).tiles(4 * features.cores[0]) * kv_heads
    shape = dict(zip("MNK", features.cores, strict=True))
    kit.launch(tuned("attention_cores"), groups, 4 * features.subgroup, **shape, **_arguments(node))


def _by_teams(
    kit: Lowering, node: Node, features: Features, deterministic: bool, only_lone: bool
) -> None:
    (*_, table, keys, values), (y,), (kv_heads, group) = node.inputs, node.outputs, _heads(node)
    pieces = [-(-pool.width // 8) for pool in (keys, values)]
    lanes = min(1 << (max(pieces) - 1).bit_length(), features.subgroup or 32)
    most_heads = max(_REGISTER_PIECES // sum(-(-count // lanes) for count in pieces), 1)
    bunches = -(-group // most_heads)

    tokens, heads, _ = y.type.bounds
    if deterministic:
        most, room = _FIXED_SPLITS, _FIXED_SPLITS * tokens
    else:
        block = read_defines(SHADERS / "attention.comp")["BLOCK"]
        most = min(-(-table.width * keys.type.bounds[2] // block), kit.threads)
        room = max(min(_BUSY_TEAMS // (kv_heads * bunches), most * tokens), 1)
    split: dict[str, Argument] = {
        "parts": kit.scratch(4 * room * heads * y.width),
        "tallies": kit.scratch(8 * room * heads),
        "room": room,
        "most_splits": most,
    }
    teams = Size(max(room, tokens) * kv_heads * bunches)
    shape = {"HEADS": -(-group // bunches), "LANES": lanes, "only_lone": only_lone}
    groups = teams.tiles(_THREADS // lanes)
    kit.launch(tuned("attention"), groups, _THREADS, **split, **shape, **_arguments(node))
    sizes: dict[str, Argument] = {"heads": heads, "width": y.width, "tokens": Size.of(y.shape[0])}
    kit.launch("join_splits", Size(min(room, tokens) * heads), 0, y=y, **split, **sizes)
