"""A tiny config for each architecture, with sizes that all differ."""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

SHARED = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-2,
    "tie_word_embeddings": False,
}
_GEMMA = {"head_dim": 16, "sliding_window": 9, "final_logit_softcapping": 2.0}
_GEMMA4 = {**_GEMMA, "model_type": "gemma4_text", "global_head_dim": 32}
_GEMMA4_31B = {
    **_GEMMA4,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 300.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
ORACLES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_yarn": {
        "model_type": "qwen3",
        "head_dim": 16,
        "rope_parameters": {**_YARN, "rope_theta": 500.0},
    },
    "gemma3_text": {**_GEMMA, "query_pre_attn_scalar": 16, "layer_types": [SLIDING, FULL]},
    "gemma4_dense": _GEMMA4_31B,
    "gemma4_moe": {
        **_GEMMA4_31B,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gemma4_text": {
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "vocab_size_per_layer_input": 50,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32},
    "qwen3_moe": {**_EXPERTS, "head_dim": 16, "norm_topk_prob": True},
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": {**_QWEN35, **_EXPERTS, "shared_expert_intermediate_size": 40},
    "hy_v3": {**_EXPERTS, "num_hidden_layers": 3, "head_dim": 16, "num_shared_experts": 2},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "head_dim": 16,
        "sliding_window": 9,
        "rope_parameters": {**_YARN, "rope_theta": 300.0, "beta_fast": 4.0, "truncate": False},
    },
    "bert": {"num_key_value_heads": 4, "layer_norm_eps": 1e-2},
}
"""What each changes in the shared config. Its name is its `model_type`, unless it gives one."""
WITH_EXPERTS = "gemma4_moe", "gpt_oss", "hy_v3", "mixtral", "qwen3_5_moe_text", "qwen3_moe"
