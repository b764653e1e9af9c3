"""Chooses the shaders for attention, and shares it out: by token, by head and by keys."""

from __future__ import annotations

from ferrule import ir
from ferrule.kernelkit import Lowering, Rule, Size
from ferrule.kernelkit.attention import Attention, rules_for_attention
from ferrule_vulkan.features import Features
from ferrule_vulkan.glsl import number, tuned

_THREADS = 128
_BUSY_TEAMS = 1024
"""Teams that keep a large GPU's memory busy. Keys are split until there are this many."""
_FIXED_SPLITS = 8
_REGISTER_PIECES = 8
"""How many runs of eight floats a thread may hold, of queries and of sums together."""
_WIDEST_ON_CORES = 128
"""A wider head's queries and sums would not stay in registers."""


def attention_rules(features: Features) -> dict[str, Rule]:
    return rules_for_attention(features, _by_teams, _by_tiles, _suits_cores)


def _suits_cores(kit: Lowering, job: Attention, features: Features) -> bool:
    return (
        features.cores is not None
        and features.subgroup // features.cores[0] in (1, 2, 4)
        and all(
            pool.dtype is not ir.F32 and pool.width % 16 == 0 and pool.width <= _WIDEST_ON_CORES
            for pool in (job.keys, job.values)
        )
    )


def _by_tiles(kit: Lowering, job: Attention, features: Features) -> None:
    assert features.cores
    workers = number("attention_cores", "WORKERS")
    groups = (job.tokens * job.group).tiles(workers * features.cores[0]) * job.kv_heads
    shape = dict(zip("MNK", features.cores, strict=True))
    kit.launch(
        tuned("attention_cores"),
        groups,
        threads=workers * features.subgroup,
        **shape,
        **job.arguments,
    )


def _by_teams(kit: Lowering, job: Attention, features: Features) -> None:
    pieces = [-(-pool.width // 8) for pool in (job.keys, job.values)]
    lanes = min(1 << (max(pieces) - 1).bit_length(), features.subgroup or 32)
    most_heads = max(_REGISTER_PIECES // sum(-(-count // lanes) for count in pieces), 1)
    bunches = -(-job.group // most_heads)

    blocks = -(-job.most_keys // number("attention", "BLOCK"))
    most = min(blocks, kit.threads)
    busy = _BUSY_TEAMS // (job.kv_heads * bunches)
    split = job.split(kit, most=most, busy=busy, fixed=_FIXED_SPLITS)
    groups = Size(split.parts * job.kv_heads * bunches).tiles(_THREADS // lanes)
    shape = {"HEADS": -(-job.group // bunches), "LANES": lanes, "only_lone": job.only_lone}
    arguments = split.arguments | job.arguments
    kit.launch(tuned("attention"), groups, threads=_THREADS, **shape, **arguments)
    job.join(kit, split)
