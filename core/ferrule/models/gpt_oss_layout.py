"""The safetensors of gpt-oss. Its experts' gates and ups alternate in one stack, which is either
in MXFP4, or transposed."""

from __future__ import annotations

from collections.abc import Collection
from itertools import chain

from ferrule.models import decoder_layout as usual
from ferrule.models.decoder_layout import FULL, SLIDING, Sizes
from ferrule.weights.expert_rules import Mxfp4
from ferrule.weights.layout import Layout, Table
from ferrule.weights.rope_config import convert_rope
from ferrule.weights.rules import Either, Linear, Parameter, Rule, Under
from ferrule.weights.settings import Settings


def _stack(source: str, target: str, shape: tuple[int, int, int], rows: slice) -> list[Rule]:
    """`target` takes these `rows` of each matrix."""
    count, all_rows, columns = shape
    kept, weight = len(range(all_rows)[rows]), f"{target}.weight"
    transposed = Parameter(
        source,
        weight,
        (count, columns, all_rows),
        lambda x: [x.swapaxes(1, 2)[:, rows]],
        becomes=(count, kept, columns),
    )
    names = f"{source}_bias", f"{target}.bias"
    bias = Parameter(*names, (count, all_rows), lambda x: [x[:, rows]], becomes=(count, kept))
    return [Either([Mxfp4(source, weight, shape, rows)], [transposed]), bias]


def table(config: Settings, names: Collection[str]) -> Table:
    sizes, hidden = Sizes.read(config), config.count("intermediate_size")
    count, width = usual.expert_count(config), sizes.width
    stacks = [
        *_stack("gate_up_proj", "ffn_gate_exps", (count, 2 * hidden, width), slice(0, None, 2)),
        *_stack("gate_up_proj", "ffn_up_exps", (count, 2 * hidden, width), slice(1, None, 2)),
        *_stack("down_proj", "ffn_down_exps", (count, width, hidden), slice(None)),
    ]
    block = [
        *usual.block_norms(sizes, "post_attention_norm"),
        *usual.attention(sizes),
        Parameter("self_attn.sinks", "attn_sinks.weight", (sizes.heads,)),
        Linear("mlp.router", "ffn_gate_inp", count, width, biased=True),
        Under("mlp.experts.", "", stacks),
    ]
    rope, divisors = convert_rope(config, sizes.head_dim)
    slides = usual.marked_layers(config, (SLIDING, FULL), lambda layer: layer % 2 == 0)
    keys = {
        **usual.decoder_keys(config, sizes),
        **usual.expert_keys(config, hidden),
        "rope.scaling.yarn_truncate": True,  # Silence means this in a config, and not in a GGUF.
        **rope,
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": slides,
    }
    return Table(keys, chain(usual.decoder(config, names, lambda _: block), divisors))


_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "rope_theta": 150000.0,
    "sliding_window": 128,
}
_ONLY = {"swiglu_alpha": (1.702,), "swiglu_limit": (7.0,)}

LAYOUTS = {"gpt_oss": Layout("gpt-oss", table, _DEFAULTS, _ONLY, quantization="mxfp4")}
