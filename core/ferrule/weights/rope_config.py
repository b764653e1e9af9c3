"""Translates a Hugging Face config's rope settings into GGUF's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir.dtypes import Array
from ferrule.weights.rules import Constant, Rule
from ferrule.weights.settings import Settings

_STILL = 1e30
"""A frequency divided by this turns nothing."""


def convert_rope(
    config: Settings, head_dim: int, *, partial: bool = False
) -> tuple[dict[str, Any], list[Rule]]:
    """The `rope.` keys, and a rule for what each frequency is divided by, if anything.

    `partial` says that the architecture's rope may cover only the start of a head.
    """
    rope = rope_settings(config)
    kind, share = rope.get("rope_type", "default"), rope.real("partial_rotary_factor", 1.0)
    if share != 1 and not partial and kind != "proportional":
        raise rope.unsupported("partial_rotary_factor", "Rope must cover the whole head.")
    if share > 1:
        raise rope.invalid("partial_rotary_factor", "at most 1")
    base, width = (
        rope.real("rope_theta", 10000.0),
        int(head_dim * rope.get("partial_rotary_factor", 1)),
    )
    keys, divisors = {"freq_base": base, "dimension_count": width}, None
    match kind:
        case "default":
            pass
        case "linear":
            keys |= _scaling(rope, rope.real("factor"))
        case "yarn":
            keys |= _yarn(rope, config.count("max_position_embeddings"))
        case "llama3":
            divisors = _llama3_divisors(rope, base, width)
        case "proportional":  # The frequencies are the whole head's, and only the first turn.
            keys["dimension_count"] = head_dim
            turns = np.arange(head_dim // 2) < width // 2
            divisors = np.where(turns, rope.real("factor", 1.0), _STILL)
        case _:
            known = "The supported scalings are linear, yarn, llama3 and proportional."
            raise rope.unsupported("rope_type", known)
    rules: list[Rule] = [] if divisors is None else [Constant("rope_freqs.weight", divisors)]
    return {f"rope.{key}": value for key, value in keys.items()}, rules


def rope_settings(config: Settings) -> Settings:
    """The old and the new form of the settings as one, with transformers' order of precedence."""
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key, value in section.values.items():
        if isinstance(value, dict):
            raise section.unsupported(key, "Every layer must have the same rope parameters.")
    values = {
        "rope_type": section.get("type"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    values |= {key: value for key, value in section.values.items() if value is not None}
    if original := config.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    newer = config.section("rope_parameters")
    # transformers would drop the base, and the model would write nonsense.
    if values["rope_theta"] is None and (base := newer.get("rope_theta")) is not None:
        raise ModelError(
            f"{config.path}: rope_scaling replaces rope_parameters, which alone has the "
            f"rope_theta of {base!r:.40}. Move the keys of rope_scaling into rope_parameters."
        )
    return Settings(config.path, values)


def _original_context(rope: Settings) -> int:
    return rope.count("original_max_position_embeddings")


def _scaling(rope: Settings, factor: float) -> dict[str, Any]:
    return {
        "scaling.type": rope.get("rope_type"),
        "scaling.factor": factor,
        "scaling.original_context_length": _original_context(rope),
    }


def _yarn(rope: Settings, context: int) -> dict[str, Any]:
    factor = rope.real("factor", context / _original_context(rope))
    keys = _scaling(rope, factor)
    slope = 0.1 * math.log(max(factor, 1.0))
    # A config replaces the usual magnitude, 1 + slope, and GGUF's key multiplies it.
    if rope.get("attention_factor") is not None:
        keys["scaling.attn_factor"] = float(np.float32(rope.real("attention_factor") / (1 + slope)))
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        ratio = (1 + slope * rope.real("mscale")) / (1 + slope * rope.real("mscale_all_dim"))
        keys["scaling.attn_factor"] = float(np.float32(ratio / (1 + slope)))
    if rope.get("truncate") is not None:
        keys["scaling.yarn_truncate"] = rope.flag("truncate")
    for beta in ("beta_fast", "beta_slow"):
        if rope.get(beta):
            keys[f"scaling.yarn_{beta}"] = rope.real(beta)
    return keys


def _llama3_divisors(rope: Settings, base: float, head_dim: int) -> Array:
    """A pair that turned often within the original context keeps its speed, and one that turned
    seldom is slowed by `factor`. Between the two, the speed is blended by the number of turns."""
    low, high = rope.real("low_freq_factor", 1.0), rope.real("high_freq_factor", 4.0)
    if high <= low:
        raise rope.invalid("high_freq_factor", "greater than low_freq_factor")
    frequencies = base ** (-np.arange(0, head_dim, 2) / head_dim)
    turns = _original_context(rope) * frequencies / (2 * math.pi)
    speeds = np.interp(turns, [low, high], [1 / rope.real("factor"), 1.0])
    return np.asarray(1 / speeds, np.float32)
