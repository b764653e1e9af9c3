"""The safetensors of Qwen3, dense or with experts."""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import chain

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import Sizes
from ferrule.models.qwen2_layout import DEFAULTS, ONLY
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Linear, Rule, Under
from ferrule.weights.settings import Settings


def _table(config: Settings, names: Collection[str], feed: Callable[[int], list[Rule]]) -> Table:
    sizes = Sizes.read(config)
    attention = [*usual.block_norms(sizes), *usual.attention(sizes), *usual.head_norms(sizes)]
    rope, divisors = convert_rope(config, sizes.head_dim)
    rules = chain(usual.decoder(config, names, lambda layer: attention + feed(layer)), divisors)
    return Table(usual.decoder_keys(config, sizes) | rope, rules)


def _feed_forward(config: Settings) -> list[Rule]:
    return usual.feed_forward(config.count("intermediate_size"), config.count("hidden_size"))


def dense(config: Settings, names: Collection[str]) -> Table:
    return _table(config, names, lambda _: _feed_forward(config))


def with_experts(config: Settings, names: Collection[str]) -> Table:
    hidden, width = config.count("moe_intermediate_size"), config.count("hidden_size")
    count, period = usual.expert_count(config), config.count("decoder_sparse_step", 1)
    if not isinstance(dense_layers := config.get("mlp_only_layers", []), list):
        raise config.invalid("mlp_only_layers", "a list of layers")
    sparse = [Linear("gate", "ffn_gate_inp", count, width), experts(count, hidden, width)]

    def feed(layer: int) -> list[Rule]:
        is_dense = layer in dense_layers or (layer + 1) % period
        return _feed_forward(config) if is_dense else [Under("mlp.", "", sparse)]

    table = _table(config, names, feed)
    routing = {"expert_weights_norm": config.flag("norm_topk_prob")}
    return Table({**table.keys, **usual.expert_keys(config, hidden), **routing}, table.rules)


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "num_key_value_heads": 4}

LAYOUTS = {
    "qwen3": Layout("qwen3", dense, DEFAULTS | {"head_dim": 128}, ONLY),
    "qwen3_moe": Layout("qwen3moe", with_experts, DEFAULTS | _EXPERTS, ONLY),
}
