"""How each Hugging Face architecture is named and laid out in GGUF. A new one is one entry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Module:
    """A layer's `.weight` and, if it has one, its `.bias`."""

    gguf_name: str
    axes: tuple[str, ...]
    """The weight's shape, in the sizes that `conversion` takes from the config."""
    pair_rows: bool = False
    """Whether each head's rows are reordered from rope on halves to rope on adjacent pairs."""


@dataclass(frozen=True)
class Architecture:
    gguf_name: str
    block: Mapping[str, Module]
    """The modules under `model.layers.N`."""
    defaults: Mapping[str, Any]
    """What transformers assumes for the keys that a config leaves out."""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """For keys that change the arithmetic, the values that the GGUF architecture can express."""


_LLAMA_BLOCK = {
    "input_layernorm": Module("attn_norm", ("width",)),
    "self_attn.q_proj": Module("attn_q", ("query", "width"), pair_rows=True),
    "self_attn.k_proj": Module("attn_k", ("key", "width"), pair_rows=True),
    "self_attn.v_proj": Module("attn_v", ("key", "width")),
    "self_attn.o_proj": Module("attn_output", ("width", "query")),
    "post_attention_layernorm": Module("ffn_norm", ("width",)),
    "mlp.gate_proj": Module("ffn_gate", ("hidden", "width")),
    "mlp.up_proj": Module("ffn_up", ("hidden", "width")),
    "mlp.down_proj": Module("ffn_down", ("width", "hidden")),
}
_LLAMA_ONLY = {"hidden_act": ("silu", "swish"), "rope_interleaved": (False,)}

ARCHITECTURES = {
    "llama": Architecture("llama", _LLAMA_BLOCK, {"max_position_embeddings": 2048}, _LLAMA_ONLY),
    "mistral": Architecture(
        "llama",
        _LLAMA_BLOCK,
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
        _LLAMA_ONLY | {"sliding_window": (None,)},
    ),
}
"""By the config's `model_type`."""
