"""As much of a model's `config.json` as its layout needs to name and order its matrices, worked
back from a GGUF."""

from __future__ import annotations

from ferrule.errors import ModelError
from ferrule.plugin.architectures import Catalogue
from ferrule.weights.adapter import TABLE
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.conversion import read_config
from ferrule.weights.layout import Layout
from ferrule.weights.settings import Settings

_MODEL_TYPES = {
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
}
"""For the architectures that transformers spells otherwise."""
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "sliding_window": "attention.sliding_window",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def implied_config(base: Checkpoint) -> tuple[Settings, Layout]:
    if base.path.is_dir():
        return read_config(base.path)
    architecture = str(base.metadata.get("general.architecture"))

    def count(key: str) -> int:
        value = base.metadata.get(f"{architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value  # One for each layer.
        return value if type(value) is int else 0

    mixtral = architecture == "llama" and count("expert_count")
    model_type = "mixtral" if mixtral else _MODEL_TYPES.get(architecture, architecture)
    layout: Layout | None = Catalogue("ferrule_layouts").get(model_type)
    if layout is None or TABLE not in base.tensors:
        raise ModelError(
            f"The safetensors of {architecture}, the architecture of {base.path}, are not known, "
            "so a PEFT folder cannot be read for it. Use a GGUF adapter."
        )
    layers = range(min(count("block_count") - count("nextn_predict_layers"), len(base.tensors)))
    dense = [f"blk.{at}.ffn_down_exps.weight" not in base.tensors for at in layers]
    values: dict[str, object] = {name: count(key) for name, key in _KEYS.items() if count(key)}
    heads = max(count("attention.head_count"), 1)
    values.setdefault("head_dim", count("embedding_length") // heads)
    values.setdefault("num_key_value_heads", heads)
    values.setdefault("intermediate_size", count("expert_feed_forward_length"))
    values |= {
        "vocab_size": base.tensors[TABLE].shape[0],
        "num_hidden_layers": len(layers),
        "enable_moe_block": not all(dense),
        "mlp_only_layers": [at for at in layers if dense[at]],
        "mlp_layer_types": ["dense" if flag else "sparse" for flag in dense],
    }
    if value_heads := count("ssm.time_step_rank"):
        recurs = [f"blk.{at}.ssm_out.weight" in base.tensors for at in layers]
        values["layer_types"] = ["linear_attention" if x else "full_attention" for x in recurs]
        values["linear_value_head_dim"] = count("ssm.inner_size") // value_heads
    return Settings(base.path, {**layout.defaults, **values}), layout
