"""Tiny random models of each architecture, saved by transformers, with the logits that it gives."""

import copy

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ferrule import runtime
from tests.models.gemma4_files import write_gemma4
from tests.weights.builders import TOKENIZER, write_json

IDS = np.random.default_rng(0).integers(0, 50, 70).tolist()
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_SHARED = {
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
MODEL_TYPES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 9,
        "layer_types": [SLIDING, FULL],
        "final_logit_softcapping": 2.0,
    },
}
"""Those whose folders Ferrule loads."""
GGUF_ONLY = {
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 9,
        "final_logit_softcapping": 2.0,
        "vocab_size_per_layer_input": 50,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    }
}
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
    **MODEL_TYPES,
    **GGUF_ONLY,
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
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 300.0,
            "factor": 4.0,
            "beta_fast": 4.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 64,
        },
    },
    "gemma4_moe": {
        "model_type": "gemma4_text",
        "layer_types": [SLIDING, FULL],
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 9,
        "final_logit_softcapping": 2.0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "bert": {"num_key_value_heads": 4, "layer_norm_eps": 1e-2},
}
"""What each changes in the shared config. Its name is its `model_type`, unless it gives one."""

_CLEAR_MARGIN = 1e-3
"""Between the last expert chosen and the first passed over, as a share of the scores' spread."""


class _Margins(torch.overrides.TorchFunctionMode):
    """Watches the routers, since rounding may decide a near tie either way."""

    least = np.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.topk:
            ranked, used = args[0].sort(descending=True).values, result.values.shape[-1]
            gaps = (ranked[..., used - 1] - ranked[..., used]) / ranked.std(-1)
            self.least = min(self.least, gaps.min().item())
        return result


def oracle_config(kind, **changes):
    values = {"model_type": kind} | _SHARED | ORACLES[kind] | changes
    return AutoConfig.for_model(**copy.deepcopy(values))


def _randomise(oracle, model_type, dtype):
    """Leaves no 0 or 1, which would hide a tensor that is misread or not read at all."""
    adds_one = model_type.startswith(("gemma3", "qwen3_5"))
    for name, values in oracle.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            values.uniform_(0.5, 1.5)
        elif name.endswith(("sinks", "dt_bias")):
            values.normal_(0.0, 1.0)
        elif name.endswith("A_log"):
            values.uniform_(-4.0, 0.5)  # From heads that remember the prompt to ones that forget.
        elif name.endswith("conv1d.weight"):
            values.normal_(0.0, 0.5)
        elif "norm" in name.lower() and name.endswith("weight"):
            values.normal_(0.0 if adds_one and "linear_attn" not in name else 1.0, 0.15)
        else:
            values.normal_(0.0, 0.15)
        # Its attention has no scale. Without one here, float32 itself loses the answer.
        if model_type == "gemma4_text" and "k_norm" in name:
            values *= len(values) ** -0.5
        if name.endswith("router.proj.weight"):
            values *= values.shape[-1] ** 0.5
        # So that the clamp at 7 acts.
        if model_type == "gpt_oss" and name.endswith("gate_up_proj"):
            values *= 4
        if model_type == "gpt_oss" and name.endswith("down_proj"):
            values /= 16
        values.copy_(values.to(dtype))


@torch.no_grad()
def randomised(oracle, dtype=torch.float32, adjust=lambda oracle: None):
    """Draws weights that `dtype` holds. Gives the logits for `IDS`, or BERT's hidden states."""
    for seed in range(20):
        torch.manual_seed(seed)
        _randomise(oracle.eval(), oracle.config.get_text_config().model_type, dtype)
        adjust(oracle)
        with _Margins() as margins:
            output = oracle(torch.tensor([IDS]))
        if margins.least > _CLEAR_MARGIN:
            return output[0][0].numpy()
    raise AssertionError("No seed gives routing that is clear of ties.")


def saved_oracle(folder, kind="llama", dtype=torch.float32, **changes):
    """Saves a model in `folder`, as `dtype`, and gives its float32 answer for `IDS`."""
    builder = AutoModel if kind == "bert" else AutoModelForCausalLM
    oracle = builder.from_config(oracle_config(kind, **changes))
    expected = randomised(oracle, dtype)
    oracle.to(dtype).save_pretrained(folder)
    if kind == "bert":
        word_piece().save(str(folder / "tokenizer.json"))
        write_pooling(folder, "mean_tokens")
    else:
        write_json(folder / "tokenizer.json", TOKENIZER)
    return expected


def word_piece():
    """Laid out as BERT's, with 50 tokens."""
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*"abcdefghijklmnopqrstuvw.,", *(f"##{letter}" for letter in "abcdefghiklmnoprstuw")]
    vocabulary = {piece: id for id, piece in enumerate(special + pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_pooling(folder, *modes, then=("Normalize",)):
    """The files that sentence-transformers adds to a folder."""
    modules = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(["Transformer", "Pooling", *then])
    ]
    write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = dict.fromkeys(["cls_token", "mean_tokens"], False) | dict.fromkeys(modes, True)
    pooling = {f"pooling_mode_{mode}": flag for mode, flag in flags.items()}
    write_json(folder / "1_Pooling" / "config.json", pooling)


def assert_logits(source, expected, backend, **options):
    """In prefill, and token by token past the sliding window, with nothing falling back."""
    options = {"kv_type": "f32", "strict": True, "threads": 1, **options}
    for chunk, count in ((512, len(IDS)), (1, 12)):
        with runtime.load(source, backend, prefill_chunk=chunk, **options) as model:
            actual = model.logits(IDS[:count])
        np.testing.assert_allclose(actual, expected[:count], atol=1e-3 * expected.std(), rtol=0)


class ArchitectureChecks:
    backend: str

    @pytest.mark.parametrize("model_type", MODEL_TYPES | GGUF_ONLY)
    def test_an_architecture_gives_the_logits_of_transformers(self, tmp_path, model_type):
        expected = saved_oracle(tmp_path, model_type)
        source = write_gemma4(tmp_path) if model_type in GGUF_ONLY else tmp_path
        assert_logits(source, expected, self.backend, deterministic=True)

    def test_a_layer_reads_a_shared_cache_that_is_on_another_device(self, tmp_path):
        expected = saved_oracle(tmp_path, "gemma4_text")
        source = write_gemma4(tmp_path)
        assert_logits(source, expected, self.backend, deterministic=True, gpu_layers=3)
