"""What a config can change in each architecture, and what it may not."""

import pytest
import torch
from tokenizers import normalizers

from ferrule import ModelError, runtime
from ferrule.nn import Settings
from tests.cli.conftest import ferrule  # noqa: F401
from tests.convert.folders import VOCABULARY, byte_level
from tests.models.configs import FULL, ORACLES, SLIDING
from tests.models.files import change_config, fusing, write_gguf
from tests.models.oracles import assert_logits, saved_oracle

QWEN35, QWEN35_ROPE = "qwen3_5_text", ORACLES["qwen3_5_text"]["rope_parameters"]
GEMMA = "gemma3_text"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
ROPES = {
    FULL: {**LINEAR, "rope_theta": 700.0},
    SLIDING: {"rope_type": "default", "rope_theta": 30.0},
}

VARIANTS = {
    "qwen2 tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "qwen3 exact yarn": ("qwen3", {"rope_parameters": {**YARN, "truncate": False}}),
    "qwen3 unnormalized routing": ("qwen3_moe", {"norm_topk_prob": False}),
    "qwen3 with a dense layer": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "qwen3 with every other layer dense": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "qwen3.5 yarn": (QWEN35, {"rope_parameters": QWEN35_ROPE | YARN}),
    "qwen3.5 a key head each": (QWEN35, {"linear_num_key_heads": 6, "tie_word_embeddings": True}),
    "qwen3.5 wider values": (QWEN35, {"linear_value_head_dim": 24, "linear_conv_kernel_dim": 3}),
    "hy3 two dense layers": ("hy_v3", {"mlp_layer_types": ["dense", "dense", "sparse"]}),
    "gpt-oss truncated yarn": ("gpt_oss", {"rope_parameters": {**YARN, "rope_theta": 300.0}}),
    "gpt-oss full first": ("gpt_oss", {"layer_types": [FULL, SLIDING]}),
    "gemma3 tied": (GEMMA, {"tie_word_embeddings": True, "final_logit_softcapping": None}),
    "gemma3 scale": (GEMMA, {"query_pre_attn_scalar": 5}),
    "gemma3 ropes": (GEMMA, {"rope_parameters": ROPES}),
    "gemma3 all sliding": (GEMMA, {"layer_types": [SLIDING, SLIDING]}),
}


@pytest.mark.parametrize(("model_type", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_logits(tmp_path, model_type, changes):
    assert_logits(tmp_path, saved_oracle(tmp_path, model_type, **changes), "cpu")


def test_gemma_with_the_keys_that_its_publisher_wrote(tmp_path):
    kinds = [SLIDING, SLIDING, FULL, SLIDING]
    changes = {"num_hidden_layers": 4, "layer_types": kinds, "tie_word_embeddings": True}
    expected = saved_oracle(tmp_path, GEMMA, rope_parameters=ROPES, **changes)
    older = {"rope_theta": 700, "rope_local_base_freq": 30, "rope_scaling": LINEAR}
    newer = "rope_parameters", "layer_types", "tie_word_embeddings"
    change_config(tmp_path, newer, sliding_window_pattern=3, **older)
    assert_logits(tmp_path, expected, "cpu")


def test_gemma4_with_the_keys_that_its_publisher_wrote(tmp_path):
    expected = saved_oracle(tmp_path, "gemma4_dense")
    change_config(tmp_path, ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)
    assert_logits(tmp_path, expected, "cpu")


@pytest.mark.parametrize("model_type", ["qwen2", "bert"])
def test_queries_keys_and_values_in_one_matrix(tmp_path, model_type):
    expected = saved_oracle(tmp_path, model_type)
    fused = write_gguf(tmp_path, fusing("attn_qkv", "attn_q", "attn_k", "attn_v"))
    assert_logits(fused, expected, "cpu")


def test_gpt_oss_from_a_file_that_has_no_key_for_its_yarn_ramp(tmp_path):
    expected = saved_oracle(tmp_path, "gpt_oss")
    assert_logits(write_gguf(tmp_path, without="rope.scaling.yarn_truncate"), expected, "cpu")


def test_the_gate_of_a_shared_expert_as_a_matrix_of_one_row(tmp_path):
    """As llama.cpp's converter writes it."""

    def as_rows(tensors):
        return {name: x[None] if "inp_shexp" in name else x for name, x in tensors.items()}

    expected = saved_oracle(tmp_path, "qwen3_5_moe_text")
    assert_logits(write_gguf(tmp_path, as_rows), expected, "cpu")


@pytest.mark.parametrize("model_type", ORACLES)
def test_bf16_loses_nothing_when_loaded_or_converted(ferrule, tmp_path, model_type):  # noqa: F811
    """A norm's weight plus 1 does not fit in bf16."""
    folder, out = tmp_path / "model", tmp_path / "model.gguf"
    expected = saved_oracle(folder, model_type, torch.bfloat16, vocab_size=VOCABULARY)
    if model_type != "bert":
        byte_level().save(str(folder / "tokenizer.json"))
    outcome = ferrule("convert", folder, out, "--type", "bf16")
    assert outcome.status == 0
    assert "keep their type" not in outcome.err
    assert_logits(folder, expected, "cpu")
    assert_logits(out, expected, "cpu")


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window True is not supported"),
        ("qwen2", {"model_type": "qwen3", "head_dim": 12}, "lacks tensor .*0.self_attn.q_norm"),
        ("qwen3", {"model_type": "llama"}, "has tensor .*k_norm.weight, which has no place"),
        ("mixtral", {"sliding_window": 4096}, "sliding_window 4096 is not supported"),
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok must be at most the 6"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit 5.0 is not supported"),
        ("hy_v3", {"mlp_layer_types": ["dense"]}, "mlp_layer_types must be"),
        ("bert", {"position_embedding_type": "relative_key"}, "'relative_key' is not supported"),
        ("bert", {"hidden_act": "gelu_new"}, "hidden_act 'gelu_new' is not supported"),
        (QWEN35, {"linear_num_key_heads": 4}, "linear_num_key_heads must be a divisor"),
        (QWEN35, {"rope_parameters": {"mrope_section": [1]}}, "mrope_section must be three"),
        (QWEN35, {"quantization_config": {"quant_method": "mxfp4"}}, "quantization_config"),
        (QWEN35, {"layer_types": None, "num_hidden_layers": 10**9}, "at most 4096"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "attention 'all' is not"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        (GEMMA, {"hidden_activation": "gelu"}, "hidden_activation 'gelu' is not supported"),
        (GEMMA, {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping 50.0 is not"),
        (GEMMA, {"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        (GEMMA, {"layer_types": [FULL]}, "layer_types must be .* each of 2 layers"),
        (GEMMA, {"layer_types": [FULL, "chunked_attention"]}, "layer_types must be"),
        (GEMMA, {"rope_parameters": {SLIDING: LINEAR}}, "sliding layer's rope cannot be scaled"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(tmp_path, model_type, changes, message):
    saved_oracle(tmp_path, model_type)
    change_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=message):
        runtime.load(tmp_path, "cpu")


@pytest.mark.parametrize(
    ("stored", "expected"),
    [(None, "110110"), (2, "101010"), (1, "000000"), (0, "111111"), ([0, 1, 1, 0, 0, 1], "011001")],
)
def test_a_pattern_is_a_period_or_a_flag_for_each_layer(stored, expected):
    marked = Settings({} if stored is None else {"a.key": stored}, "a").pattern("key", 6, period=3)
    assert "".join(str(int(marked(layer))) for layer in range(6)) == expected


@pytest.mark.parametrize("stored", [[True], [1, 2], "yes", -1])
def test_a_bad_pattern_is_named(stored):
    with pytest.raises(ModelError, match=r"its a\.key is "):
        Settings({"a.key": stored}, "a").pattern("key", 2, period=3)


def test_a_tokenizer_that_composes_accents_as_qwens_does_is_converted(ferrule, tmp_path):  # noqa: F811
    folder, out, tokenizer = tmp_path / "model", tmp_path / "model.gguf", byte_level()
    saved_oracle(folder, "qwen3", vocab_size=VOCABULARY)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert ferrule("convert", folder, out, "--type", "f16").status == 0
    with runtime.load(out, "cpu") as model:
        assert model.tokenize("cafe\u0301") == tokenizer.encode("caf\u00e9").ids
