"""The safetensors of Gemma 3's text model."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain
from typing import Any

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import FULL, SLIDING, Sizes
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Rule, norm
from ferrule.weights.settings import Settings

_SHIFT = 1


def sandwich_norms(sizes: Sizes, shift: float = 0) -> list[Rule]:
    return [
        *usual.block_norms(sizes, "post_attention_norm", shift),
        norm("pre_feedforward_layernorm", "ffn_norm", sizes.width, shift),
        norm("post_feedforward_layernorm", "post_ffw_norm", sizes.width, shift),
    ]


def window_keys(config: Settings, slides: list[bool]) -> dict[str, Any]:
    rope = config.section("rope_parameters").section(SLIDING)
    if rope.get("rope_type", "default") != "default":
        raise rope.unsupported("rope_type", "A sliding layer's rope cannot be scaled.")
    base = rope.real("rope_theta", config.real("rope_local_base_freq", 10000.0))
    return {
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": base,
    }


def with_full_rope(config: Settings) -> Settings:
    """The config as if every layer saw the whole context."""
    full = config.section("rope_parameters").section(FULL)
    rope = {**full.values, **config.section("rope_scaling").values}
    return config.updated({"rope_parameters": rope, "rope_scaling": None})


def table(config: Settings, names: Collection[str]) -> Table:
    sizes, period = Sizes.read(config), config.count("sliding_window_pattern", 6)
    slides = usual.marked_layers(config, (SLIDING, FULL), lambda layer: (layer + 1) % period > 0)
    block = [
        *sandwich_norms(sizes, _SHIFT),
        *usual.attention(sizes),
        *usual.head_norms(sizes, _SHIFT),
        *usual.feed_forward(config.count("intermediate_size"), sizes.width),
    ]
    rope, divisors = convert_rope(with_full_rope(config), sizes.head_dim)
    keys = {
        **usual.decoder_keys(config, sizes),
        **window_keys(config, slides),
        **rope,
        "attention.scale": config.real("query_pre_attn_scalar") ** -0.5,
    }
    return Table(keys, chain(usual.decoder(config, names, lambda _: block, shift=_SHIFT), divisors))


DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_OWN = {"query_pre_attn_scalar": 256, "sliding_window": 4096, "vocab_size": 262208}
_ONLY = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attn_logit_softcapping": (None,),
    "use_bidirectional_attention": (False,),
}

LAYOUTS = dict.fromkeys(("gemma3", "gemma3_text"), Layout("gemma3", table, DEFAULTS | _OWN, _ONLY))
