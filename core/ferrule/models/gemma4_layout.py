"""The safetensors of Gemma 4's text models. Unlike Gemma 3's, their norms add nothing."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import FULL, SLIDING, Sizes
from ferrule.models.gemma3_layout import DEFAULTS, sandwich_norms, window_keys, with_full_rope
from ferrule.models.gemma4_vision_layout import TOWER
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Ignored, Linear, Parameter, Rule, Under, norm
from ferrule.weights.settings import Settings

_PER_LAYER = "head_dim", "num_key_value_heads"


def _layer_sizes(config: Settings, slides: list[bool]) -> list[Sizes]:
    """A config has either what each layer changes, or what all the full ones do."""
    if config.get("per_layer_config") is None:
        full = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return [Sizes.read(config if sliding else config.updated(full)) for sliding in slides]
    listed = config.section("per_layer_config")
    changes = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    sizes = [Sizes.read(config.updated(changes.get(str(at), {}))) for at in range(len(slides))]
    kinds = {(sliding, layer.head_dim) for sliding, layer in zip(slides, sizes, strict=True)}
    if len(kinds) > len(set(slides)) or set(chain(*changes.values())).difference(_PER_LAYER):
        advice = f"It may set {' and '.join(_PER_LAYER)}, with one head_dim for a kind of layer."
        raise config.unsupported("per_layer_config", advice)
    return sizes


def _attention(sizes: Sizes, *, shares: bool, keys_are_values: bool) -> list[Rule]:
    (q, k, v, output), (q_norm, k_norm) = usual.attention(sizes), usual.head_norms(sizes)
    if shares:
        spare = Ignored("self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm.")
        return [q, q_norm, output, spare]
    return [q, q_norm, k, k_norm, *([] if keys_are_values else [v]), output]


def _experts(count: int, hidden: int, width: int) -> list[Rule]:
    return [
        Linear("router.proj", "ffn_gate_inp", count, width),
        Parameter("router.scale", "ffn_gate_inp.scale", (width,)),
        Parameter("router.per_expert_scale", "ffn_down_exps.scale", (count,)),
        experts(count, hidden, width, fused=True),
        norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", width),
        norm("post_feedforward_layernorm_1", "post_ffw_norm_1", width),
        norm("post_feedforward_layernorm_2", "post_ffw_norm_2", width),
    ]


def _own_inputs(config: Settings, sizes: Sizes, each: int) -> tuple[list[Rule], list[Rule]]:
    """The rules for per-layer embeddings: those of the model, and those of a block."""
    width, total = sizes.width, sizes.layers * each
    names = "embed_tokens_per_layer.weight", "per_layer_token_embd.weight"
    return [
        Parameter(*names, (config.count("vocab_size"), total)),
        Linear("per_layer_model_projection", "per_layer_model_proj", total, width),
        norm("per_layer_projection_norm", "per_layer_proj_norm", each),
    ], [
        Linear("per_layer_input_gate", "inp_gate", each, width),
        Linear("per_layer_projection", "proj", width, each),
        norm("post_per_layer_input_norm", "post_norm", width),
    ]


def table(config: Settings, names: Collection[str]) -> Table:
    slides = usual.marked_layers(config, (SLIDING, FULL), lambda layer: (layer + 1) % 6 > 0)
    slides[-1] = False  # As transformers has it, whatever the config says.
    layers = _layer_sizes(config, slides)
    full, narrow = layers[-1], layers[slides.index(any(slides))].head_dim
    sharing = config.count("num_kv_shared_layers", 0, least=0)
    each = config.count("hidden_size_per_layer_input", 0, least=0)
    shares = [at >= full.layers - sharing for at in range(full.layers)]
    doubles = config.flag("use_double_wide_mlp")
    hidden = [config.count("intermediate_size") * (1 + (doubles and share)) for share in shares]

    rope, divisors = convert_rope(with_full_rope(config), full.head_dim)
    keys = {
        **usual.decoder_keys(config, full),
        **window_keys(config, slides),
        **rope,
        "feed_forward_length": hidden,
        "attention.head_count_kv": [layer.kv_heads for layer in layers],
        "attention.key_length_swa": narrow,
        "attention.value_length_swa": narrow,
        "attention.shared_kv_layers": sharing,
        "rope.dimension_count_swa": narrow,
        "embedding_length_per_layer_input": each,
    }
    inputs, in_every_block = _own_inputs(config, full, each) if each else ([], [])
    if config.flag("enable_moe_block"):
        expert_hidden = config.count("moe_intermediate_size")
        keys |= usual.expert_keys(config, expert_hidden, used="top_k_experts")
        in_every_block += _experts(usual.expert_count(config), expert_hidden, full.width)

    def block(at: int) -> list[Rule]:
        alike = config.flag("attention_k_eq_v") and not slides[at]
        return [
            *sandwich_norms(full),
            *_attention(layers[at], shares=shares[at], keys_are_values=alike),
            *usual.feed_forward(hidden[at], full.width),
            *in_every_block,
            Parameter("layer_scalar", "layer_output_scale.weight", (1,)),
        ]

    rest = [Under(usual.root_of(names), "", inputs), *divisors]
    return Table(keys, chain(usual.decoder(config, names, block), rest), {"add_bos_token": True})


_PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_DEFAULTS = DEFAULTS | {"rope_parameters": {FULL: _PROPORTIONAL}, "vocab_size": 262144}
_ONLY = {
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (None, "vision"),
}
_USUAL = Layout(
    "gemma4", table, _DEFAULTS | {"hidden_size_per_layer_input": 256, "sliding_window": 512}, _ONLY
)
_UNIFIED = replace(
    _USUAL, defaults=_DEFAULTS | {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
)

LAYOUTS = {
    "gemma4": replace(_USUAL, tower=TOWER),
    "gemma4_text": _USUAL,
    "gemma4_unified": _UNIFIED,
    "gemma4_unified_text": _UNIFIED,
}
