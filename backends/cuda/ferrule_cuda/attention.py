"""Chooses the kernels for attention, and shares it out: by token, by head and by keys."""

from __future__ import annotations

from ferrule import ir
from ferrule.kernelkit import Lowering, Rule, Size
from ferrule.kernelkit.attention import Attention, rules_for_attention
from ferrule.kernelkit.variants import Variant
from ferrule_cuda.features import Features
from ferrule_cuda.source import tuned
from ferrule_cuda.variants import VARIANTS, number

_FIXED_SPLITS = 4


def attention_rules(features: Features) -> dict[str, Rule]:
    return rules_for_attention(features, _by_teams, _by_tiles, _suits_cores)


def _suits_cores(kit: Lowering, job: Attention, features: Features) -> bool:
    """The kernel reads halves, and blocks as a state stores them."""
    return features.tensor_cores and all(
        pool.dtype is not ir.F32 and pool.width % 8 == 0 and kit.values(pool).state
        for pool in (job.keys, job.values)
    )


def _narrowest(kernel: str, job: Attention) -> list[Variant]:
    needed = max(job.keys.width, job.values.width)
    width = min(v.constants["WIDTH"] for v in VARIANTS[kernel] if v.constants["WIDTH"] >= needed)
    return [variant for variant in VARIANTS[kernel] if variant.constants["WIDTH"] == width]


def _by_tiles(kit: Lowering, job: Attention, features: Features) -> None:
    name = "attention_cores"
    (variant,) = _narrowest(name, job)
    sharers = max(variant.constants["WIDTH"] // number(name, "WARP_COLUMNS"), 1)
    rows = variant.threads // 32 // sharers * number(name, "WARP_ROWS")
    groups = (job.tokens * job.group).tiles(rows) * job.kv_heads
    kit.launch(tuned(name), groups, threads=variant.threads, **variant.constants, **job.arguments)


def _by_teams(kit: Lowering, job: Attention, features: Features) -> None:
    single, several = _narrowest("attention", job)
    variant = several if job.group > 1 else single
    per_token = job.kv_heads * -(-job.group // variant.constants["HEADS"])
    most = number("attention", "MOST_SPLITS")
    busy = variant.min_blocks * features.multiprocessors // per_token
    split = job.split(kit, most=most, busy=busy, fixed=_FIXED_SPLITS)
    kit.launch(
        tuned("attention"),
        Size(split.parts * per_token),
        threads=variant.threads,
        arrivals=kit.counters(split.tokens * per_token),
        only_lone=job.only_lone,
        **split.arguments,
        **variant.constants,
        **job.arguments,
    )
