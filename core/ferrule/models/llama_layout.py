"""The safetensors of Llama, Mistral and Mixtral."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain

from ferrule.ir import Array
from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import SILU, Sizes
from ferrule.weights.expert_rules import experts
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Either, Linear, Rule, Under
from ferrule.weights.settings import Settings


def _table(config: Settings, names: Collection[str], feed: list[Rule]) -> Table:
    sizes = Sizes.read(config)

    def pair_rows(x: Array) -> list[Array]:
        """From rope on a head's two halves to rope on adjacent pairs."""
        return [x.reshape(-1, 2, sizes.head_dim // 2, *x.shape[1:]).swapaxes(1, 2)]

    block = [*usual.block_norms(sizes), *usual.attention(sizes, pair_rows), *feed]
    rope, divisors = convert_rope(config, sizes.head_dim)
    rules = chain(usual.decoder(config, names, lambda _: block), divisors)
    return Table(usual.decoder_keys(config, sizes) | rope, rules)


def dense(config: Settings, names: Collection[str]) -> Table:
    hidden, width = config.count("intermediate_size"), config.count("hidden_size")
    feed = usual.feed_forward(hidden, width, biased=config.flag("mlp_bias"))
    return _table(config, names, feed)


def mixtral(config: Settings, names: Collection[str]) -> Table:
    hidden, width = config.count("intermediate_size"), config.count("hidden_size")
    count = usual.expert_count(config)
    sparse = [
        Linear("gate", "ffn_gate_inp", count, width),
        experts(count, hidden, width, names=("w1", "w3", "w2")),
    ]
    homes = ([Under(home, "", sparse)] for home in ("mlp.", "block_sparse_moe."))
    table = _table(config, names, [Either(*homes)])
    return Table({**table.keys, **usual.expert_keys(config, hidden)}, table.rules)


_ONLY = {"hidden_act": SILU, "rope_interleaved": (False,)}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_MIXTRAL = {"num_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_NO_WINDOW = _ONLY | {"sliding_window": (None,)}

LAYOUTS = {
    "llama": Layout("llama", dense, {"max_position_embeddings": 2048}, _ONLY),
    "mistral": Layout("llama", dense, _MISTRAL | {"sliding_window": 4096}, _NO_WINDOW),
    "mixtral": Layout("llama", mixtral, _MISTRAL | _MIXTRAL, _NO_WINDOW),
}
