"""The safetensors of Hy3, under its publisher's names or those of transformers."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import SILU, Sizes
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Either, Linear, Parameter, Rule, Under, norm
from ferrule.weights.settings import Settings

_SIGMOID = 2


def _sparse(count: int, hidden: int, shared: int, width: int) -> Rule:
    def named(router: str, bias: str, shared_expert: str) -> list[Rule]:
        return [
            Linear(router, "ffn_gate_inp", count, width),
            Parameter(bias, "exp_probs_b", (count,)),
            *usual.feed_forward(shared, width, shared_expert, "_shexp"),
        ]

    newer = named("gate", "e_score_correction_bias", "shared_experts")
    published = named("router.gate", "expert_bias", "shared_mlp")
    return Under("mlp.", "", [Either(newer, published), experts(count, hidden, width, fused=True)])


def _drafter(config: Settings, width: int) -> Rule:
    table = config.count("vocab_size"), width
    ends = [
        Linear("eh_proj", "eh_proj", width, 2 * width),
        norm("enorm", "enorm", width),
        norm("hnorm", "hnorm", width),
        Either([norm("final_layernorm", "shared_head_norm", width)], []),
        Either([Linear("embed_tokens", "embed_tokens", *table)], []),
        Either([Linear("shared_head.head", "shared_head_head", *table)], []),
    ]
    return Under("", "nextn.", ends)


def table(config: Settings, names: Collection[str]) -> Table:
    sizes, hidden = Sizes.read(config), config.count("moe_intermediate_size")
    shared, leading = (
        hidden * config.count("num_shared_experts"),
        config.get("first_k_dense_replace"),
    )
    if type(leading) is not int:
        raise config.invalid("first_k_dense_replace", "an integer")
    kinds = "dense", "sparse"
    is_dense = usual.marked_layers(config, kinds, lambda at: at < leading, "mlp_layer_types")
    attention = [*usual.block_norms(sizes), *usual.attention(sizes), *usual.head_norms(sizes)]
    dense = attention + usual.feed_forward(config.count("intermediate_size"), sizes.width)
    sparse = [*attention, _sparse(usual.expert_count(config), hidden, shared, sizes.width)]

    home = f"{usual.root_of(names)}layers."
    stated = config.get("num_nextn_predict_layers")
    drafting = usual.count_blocks(names, home, start=sizes.layers) if stated else 0
    drafters = [
        Under(f"{home}{at}.", f"blk.{at}.", [*sparse, _drafter(config, sizes.width)])
        for at in range(sizes.layers, sizes.layers + drafting)
    ]
    rope, divisors = convert_rope(config, sizes.head_dim)
    keys = {
        **usual.decoder_keys(config, sizes, drafting),
        **usual.expert_keys(config, hidden),
        **rope,
        "expert_shared_feed_forward_length": shared,
        "expert_gating_func": _SIGMOID,
        "expert_weights_norm": config.flag("route_norm", True),
        "expert_weights_scale": config.real("router_scaling_factor"),
    }
    body = usual.decoder(config, names, lambda at: dense if is_dense[at] else sparse)
    return Table(keys, chain(body, drafters, divisors))


_DEFAULTS = {
    "first_k_dense_replace": 1,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "num_shared_experts": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 11158840.0,
    "router_scaling_factor": 2.826,
}
_ONLY = {"hidden_act": SILU, "moe_router_use_sigmoid": (True,)}

LAYOUTS = {"hy_v3": Layout("hy_v3", table, _DEFAULTS, _ONLY)}
