"""The safetensors of Qwen2 and Qwen2.5."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import SILU, Sizes
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.settings import Settings

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
ONLY = {"hidden_act": SILU, "use_sliding_window": (False,)}


def table(config: Settings, names: Collection[str]) -> Table:
    sizes = Sizes.read(config)
    *projections, output = usual.attention(sizes)
    block = [
        *usual.block_norms(sizes),
        *(replace(projection, biased=True) for projection in projections),
        output,
        *usual.feed_forward(config.count("intermediate_size"), sizes.width),
    ]
    rope, divisors = convert_rope(config, sizes.head_dim)
    rules = chain(usual.decoder(config, names, lambda _: block), divisors)
    return Table(usual.decoder_keys(config, sizes) | rope, rules)


LAYOUTS = {"qwen2": Layout("qwen2", table, DEFAULTS, ONLY)}
