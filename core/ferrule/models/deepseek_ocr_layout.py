"""The safetensors of DeepSeek-OCR's text model, whose `model_type` is that of DeepSeek-VL2."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import SILU, Sizes
from ferrule.models.deepseek_ocr_vision_layout import TOWER
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Ignored, Linear, Under
from ferrule.weights.settings import Settings

_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
"""It was trained on a picture and an instruction, with no roles."""


def table(config: Settings, names: Collection[str]) -> Table:
    sizes, hidden = Sizes.read(config), config.count("moe_intermediate_size")
    count, shared = config.count("n_routed_experts"), config.count("n_shared_experts")
    leading = config.count("first_k_dense_replace", 0, least=0)
    attention = [*usual.block_norms(sizes), *usual.attention(sizes)]
    dense = attention + usual.feed_forward(config.count("intermediate_size"), sizes.width)
    mixture = [
        Linear("gate", "ffn_gate_inp", count, sizes.width),
        experts(count, hidden, sizes.width),
        *usual.feed_forward(shared * hidden, sizes.width, "shared_experts", "_shexp"),
    ]
    sparse = [*attention, Under("mlp.", "", mixture)]
    rope, divisors = convert_rope(config, sizes.head_dim)
    keys = {
        **usual.decoder_keys(config, sizes),
        **usual.expert_keys(config.updated({"num_experts": count}), hidden),
        **rope,
        "leading_dense_block_count": leading,
        "expert_shared_count": shared,
        "expert_weights_norm": config.flag("norm_topk_prob"),
        "expert_weights_scale": config.real("routed_scaling_factor", 1.0),
    }
    body = usual.decoder(config, names, lambda at: dense if at < leading else sparse)
    rules = chain(body, divisors, [Ignored(*TOWER.prefixes)])
    return Table(keys, rules, {"add_bos_token": True}, _TEMPLATE)


_ONLY = {
    "hidden_act": SILU,
    "moe_layer_freq": (1,),
    "rope_scaling": (None,),
    "scoring_func": ("softmax",),
    "topk_method": ("greedy",),
    "use_mla": (False,),
}
_DEFAULTS = {"max_position_embeddings": 2048, "use_mla": True}

LAYOUTS = {"deepseek_vl_v2": Layout("deepseek2-ocr", table, _DEFAULTS, _ONLY, tower=TOWER)}
