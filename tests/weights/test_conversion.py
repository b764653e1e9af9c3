import codecs
import mmap

import ml_dtypes
import numpy as np
import pytest

from ferrule.errors import ModelError
from ferrule.ir.dtypes import F32
from ferrule.weights import open_checkpoint, pieces
from tests.weights.builders import contents, llama_tensors, write_folder, write_json


@pytest.mark.parametrize(
    ("dtype", "file_type"),
    [(np.float32, "all F32"), (np.float16, "F16"), (ml_dtypes.bfloat16, "BF16")],
)
def test_tensors_take_gguf_names_and_order(tmp_path, monkeypatch, dtype, file_type):
    monkeypatch.setattr(pieces, "_SLAB_VALUES", 100)
    source = llama_tensors(dtype, bias=True)
    checkpoint = open_checkpoint(write_folder(tmp_path, source))
    tensors = checkpoint.tensors
    assert checkpoint.file_type == file_type
    assert len(tensors) == len(source)
    for ours, theirs in {
        "token_embd.weight": "model.embed_tokens.weight",
        "output.weight": "lm_head.weight",
        "output_norm.weight": "model.norm.weight",
        "blk.1.attn_norm.weight": "model.layers.1.input_layernorm.weight",
        "blk.1.ffn_norm.weight": "model.layers.1.post_attention_layernorm.weight",
        "blk.1.attn_v.weight": "model.layers.1.self_attn.v_proj.weight",
        "blk.1.attn_output.bias": "model.layers.1.self_attn.o_proj.bias",
        "blk.0.ffn_gate.weight": "model.layers.0.mlp.gate_proj.weight",
        "blk.0.ffn_up.weight": "model.layers.0.mlp.up_proj.weight",
        "blk.0.ffn_down.weight": "model.layers.0.mlp.down_proj.weight",
    }.items():
        np.testing.assert_array_equal(tensors[ours].values(), source[theirs].astype("f4"))
    for role, heads in (("q", 4), ("k", 2)):
        order = [h * 16 + i + half for h in range(heads) for i in range(8) for half in (0, 8)]
        for part in ("weight", "bias"):
            expected = source[f"model.layers.1.self_attn.{role}_proj.{part}"][order].astype("f4")
            np.testing.assert_array_equal(tensors[f"blk.1.attn_{role}.{part}"].values(), expected)
    assert all(weight.dtype is F32 for weight in tensors.values() if len(weight.shape) == 1)
    assert isinstance(tensors["blk.0.ffn_up.weight"].storage, mmap.mmap)


def test_hyperparameters(tmp_path):
    metadata = open_checkpoint(write_folder(tmp_path, rope_theta=500)).metadata
    assert metadata["general.architecture"] == "llama"
    assert {key[6:]: value for key, value in metadata.items() if key.startswith("llama.")} == {
        "block_count": 2,
        "context_length": 256,
        "embedding_length": 32,
        "feed_forward_length": 48,
        "vocab_size": 40,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 16,
        "attention.value_length": 16,
        "attention.layer_norm_rms_epsilon": float(np.float32(1e-5)),
        "rope.freq_base": 500.0,
        "rope.dimension_count": 16,
    }


def test_shards_and_mistral_give_the_same_tensors(tmp_path):
    whole = contents(open_checkpoint(write_folder(tmp_path / "a")))
    folder = write_folder(tmp_path / "模型", shards=3, model_type="mistral", sliding_window=None)
    assert contents(open_checkpoint(folder)) == whole
    (folder / "model-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"missing its weights file model-1\.safetensors"):
        open_checkpoint(folder)


@pytest.mark.parametrize("left_out", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_a_tied_output_is_absent(tmp_path, left_out):
    source = llama_tensors()
    table = source["lm_head.weight"] = source["model.embed_tokens.weight"].copy()
    source.pop(left_out, None)
    tensors = open_checkpoint(write_folder(tmp_path, source, tie_word_embeddings=True)).tensors
    assert "output.weight" not in tensors
    np.testing.assert_array_equal(tensors["token_embd.weight"].values(), table)


def test_an_output_that_differs_is_kept_though_declared_tied(tmp_path):
    folder = write_folder(tmp_path, tie_word_embeddings=True)
    assert "output.weight" in open_checkpoint(folder).tensors


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported.*llama, mistral, mixtral"),
        ({"model_type": "mistral"}, "sliding_window 4096"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"rope_parameters": {"full_attention": {}}}, "full_attention"),
        ({"rope_scaling": {"type": "linear"}}, "factor must be a positive number"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "a divisor"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \(48, 32\)"),
        ({"num_hidden_layers": 10**9}, "lacks tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1.* has no place"),
        ({"eos_token_id": "two"}, "eos_token_id must be"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        open_checkpoint(write_folder(tmp_path, **config))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:5], "cut short"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "damaged"),
        ("model.safetensors", lambda data: data.replace(b"F32", b"I32"), "type I32"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/", "Git LFS"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda _: b"[]", "JSON object"),
        ("tokenizer.json", lambda _: b'{"added_tokens": [1]}', "added_tokens"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, cause):
    path = write_folder(tmp_path) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"{name}.*{cause}"):
        open_checkpoint(tmp_path)


def test_an_index_cannot_point_out_of_its_folder(tmp_path):
    write_folder(tmp_path)
    folder = write_folder(tmp_path / "inner", shards=2)
    index = {"weight_map": {"lm_head.weight": "../model.safetensors"}}
    write_json(folder / "model.safetensors.index.json", index)
    with pytest.raises(ModelError, match="weight_map"):
        open_checkpoint(folder)


def test_special_tokens_and_templates(tmp_path):
    write_folder(tmp_path)
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    options = {"eos_token": {"content": "<end>"}, "unk_token": "<unk>", "add_bos_token": False}
    write_json(tmp_path / "tokenizer_config.json", options | {"chat_template": templates})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [5, 3]})
    metadata = open_checkpoint(tmp_path).metadata
    assert {key[10:]: value for key, value in metadata.items() if key[:10] == "tokenizer."} == {
        "huggingface.json": (tmp_path / "tokenizer.json").read_text("utf-8"),
        "chat_template": "D",
        "chat_template.tools": "T",
        "ggml.add_bos_token": False,
        "ggml.bos_token_id": 1,
        "ggml.eos_token_id": 3,
        "ggml.eos_token_ids": [3, 5, 2],
        "ggml.unknown_token_id": 0,
    }
    (tmp_path / "chat_template.jinja").write_text("J")
    assert open_checkpoint(tmp_path).metadata["tokenizer.chat_template"] == "J"


def test_a_bom_and_crlf_change_nothing(tmp_path):
    write_folder(tmp_path, shards=2)
    (tmp_path / "chat_template.jinja").write_text("one\ntwo")
    plain = open_checkpoint(tmp_path).metadata
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert open_checkpoint(tmp_path).metadata == plain
