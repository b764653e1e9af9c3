"""Shares attention out: a lone token by its heads and its keys, and a prompt in tiles of tokens."""

from __future__ import annotations

from dataclasses import replace

from ferrule.kernelkit import Lowering, Rule, Size
from ferrule.kernelkit.attention import Attention, rules_for_attention
from ferrule.kernelkit.lowering import Argument
from ferrule_opencl.features import Features
from ferrule_opencl.source import number, tuned

_FIXED_SPLITS = 4
_GROUPS_PER_UNIT = 4
"""Keys are split until a device has this many work groups for each compute unit."""
_LONE_ROWS, _TILE_ROWS = 4, 16
_MOST_LOCAL_BYTES = 32 << 10
"""A work group that took more would have its compute unit to itself."""


def attention_rules(features: Features) -> dict[str, Rule]:
    return rules_for_attention(features, _by_splits, _by_tiles)


def _pieces(job: Attention) -> int:
    return -(-job.values.width // 8)


def _rows(job: Attention, features: Features, wanted: int) -> int:
    """As many queries as fit in the kernel's `Board`, and four pieces of sums in each thread."""
    threads, widest = features.threads, max(job.keys.width, job.values.width)
    room = min(features.local_bytes, _MOST_LOCAL_BYTES) - 8 * threads - 32
    fitting = min(room // (4 * (widest + -widest % 8 + threads + 6)), 4 * threads // _pieces(job))
    return min(wanted, 1 << max(fitting, 1).bit_length() - 1)


def _launch(
    kit: Lowering, job: Attention, groups: Size, rows: int, which: str, **arguments: Argument
) -> None:
    kit.launch(
        tuned("attention"),
        groups,
        ROWS=rows,
        LANES=min(1 << (_pieces(job) - 1).bit_length(), kit.threads),
        which=number("attention.cl", which),
        **arguments,
        **job.arguments,
    )


def _by_tiles(kit: Lowering, job: Attention, features: Features) -> None:
    rows = _rows(job, features, _TILE_ROWS)
    bunches = -(-job.group // rows)
    heads = -(-job.group // bunches)
    groups = job.tokens.tiles(rows // heads) * (job.kv_heads * bunches)
    tile = {"tile_tokens": rows // heads, "tile_heads": heads}
    unsplit = replace(job, only_lone=False).split(kit, most=1, busy=1, fixed=1).arguments
    _launch(kit, job, groups, rows, "OTHER_TOKENS", **tile, **unsplit)


def _by_splits(kit: Lowering, job: Attention, features: Features) -> None:
    rows = _rows(job, features, 1 if job.group == 1 else _LONE_ROWS)
    per_token = job.kv_heads * -(-job.group // rows)
    most = min(-(-job.most_keys // kit.threads), kit.threads)
    busy = _GROUPS_PER_UNIT * features.units // per_token
    split = job.split(kit, most=most, busy=busy, fixed=_FIXED_SPLITS)
    groups, which = Size(split.parts * per_token), "LONE_TOKENS" if job.only_lone else "ALL_TOKENS"
    _launch(kit, job, groups, rows, which, tile_tokens=1, tile_heads=rows, **split.arguments)
    job.join(kit, split)
