"""Chooses the kernels for attention, and shares it out: by token, by head and by keys."""

from __future__ import annotations

from ferrule.kernelkit import Lowering, Rule, Size
from ferrule.kernelkit.attention import Attention, rules_for_attention
from ferrule_sycl.limits import LANES, Limits
from ferrule_sycl.source import kernels, number

_FIXED_SPLITS = 4
_MOST_SPLITS = 64
_MOST_HEADS = 4
"""For one sub-group in decoding. With more, too few sub-groups would share the work."""


def attention_rules(limits: Limits) -> dict[str, Rule]:
    return rules_for_attention(limits, _by_splits, _by_tiles, _suits_tiles)


def _queries(job: Attention) -> int:
    """How many a sub-group has registers for."""
    spans = -(-job.values.width // number("flash.hpp", "SPAN"))
    return number("flash.hpp", "QUADS") // spans


def _board_words(job: Attention) -> int:
    columns = sum(pool.width + -pool.width % 8 for pool in (job.keys, job.values))
    return columns * number("attention_tiles.cpp", "PITCH")


def _suits_tiles(kit: Lowering, job: Attention, limits: Limits) -> bool:
    return 4 * _board_words(job) <= limits.local_bytes


def _by_tiles(kit: Lowering, job: Attention, limits: Limits) -> None:
    queries = _queries(job)
    kit.launch(
        kernels()["attention_tiles"],
        (job.tokens * job.group).tiles(queries * limits.sub_groups) * job.kv_heads,
        QUERIES=queries,
        board_words=_board_words(job),
        **job.arguments,
    )


def _by_splits(kit: Lowering, job: Attention, limits: Limits) -> None:
    bunches = -(-job.group // min(_queries(job), _MOST_HEADS))
    per_token = job.kv_heads * bunches
    blocks = max(-(-job.most_keys // LANES), 1)
    most = min(_MOST_SPLITS, kit.threads, blocks)
    busy = limits.resident // per_token
    split = job.split(kit, most=most, busy=busy, fixed=_FIXED_SPLITS)
    ahead = number("flash.hpp", "MOST_AHEAD")
    kit.launch(
        kernels()["attention"],
        Size(split.parts * per_token).tiles(limits.sub_groups),
        QUERIES=-(-job.group // bunches),
        AHEAD=ahead if limits.gpu and job.keys.width % (8 * ahead) == 0 else 1,
        only_lone=job.only_lone,
        **split.arguments,
        **job.arguments,
    )
    job.join(kit, split)
