"""Each way that an architecture's safetensors are laid out."""

import mmap
import shutil

import numpy as np
import pytest

from ferrule import ModelError, runtime
from ferrule.ir.dtypes import F32, MXFP4, Q8_0
from ferrule.weights import open_checkpoint, pieces
from tests.cli.conftest import ferrule  # noqa: F401
from tests.convert.folders import VOCABULARY, byte_level
from tests.models.configs import ORACLES, WITH_EXPERTS
from tests.models.files import change_config, read_tensors, write_gguf, write_tensors
from tests.models.oracles import IDS, assert_logits, saved_case, saved_oracle
from tests.models.published import WRAPPERS, saved_mxfp4, saved_with_drafter, saved_wrapper
from tests.weights.builders import contents
from tests.weights.conftest import cache  # noqa: F401 (it applies to every test)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_of_a_multimodal_one(tmp_path, model_type, tied):
    assert_logits(tmp_path, saved_wrapper(tmp_path, model_type, tied), "cpu")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "qwen3_5_moe_text", "hy_v3"])
def test_experts_stacked_as_transformers_holds_them(tmp_path, kind):
    assert any(".experts.5." in name for name in read_tensors(saved_case(kind)[0]))
    expected = saved_oracle(tmp_path, kind, saving={"save_original_format": False})
    assert any(name.endswith("experts.gate_up_proj") for name in read_tensors(tmp_path))
    assert_logits(tmp_path, expected, "cpu")


def test_a_stack_of_gates_and_ups_stays_mapped():
    tensors = open_checkpoint(saved_case("gemma4_moe")[0]).tensors
    assert isinstance(tensors["blk.0.ffn_gate_up_exps.weight"].storage, mmap.mmap)


def test_opening_a_folder_copies_nothing(monkeypatch):
    monkeypatch.setattr(pieces.Piece, "data", None)
    assert open_checkpoint(saved_case("mixtral")[0]).tensors["blk.0.ffn_up_exps.weight"].nbytes


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "mixtral", "mxfp4"])
@pytest.mark.parametrize("slab", [1, 200, 3000])
def test_the_size_of_the_parts_changes_nothing(tmp_path, monkeypatch, kind, slab):
    if kind == "mxfp4":
        saved_mxfp4(tmp_path)
    folder = tmp_path if kind == "mxfp4" else saved_case(kind)[0]
    whole = contents(open_checkpoint(folder))
    monkeypatch.setattr(pieces, "_SLAB_VALUES", slab)
    assert contents(open_checkpoint(folder)) == whole


def test_experts_in_mxfp4_keep_their_values(tmp_path):
    """The CPU rounds a quantized product's input, so logits are compared on the decoded values."""
    expected = saved_mxfp4(tmp_path)
    assert_logits(write_gguf(tmp_path), expected, "cpu")
    with runtime.load(tmp_path, "cpu", strict=True) as model:
        assert model.info.file_type == "MXFP4 MoE"
        assert np.median(np.abs(model.logits(IDS) - expected)) < 0.02 * expected.std()
    plain, quantized = (open_checkpoint(tmp_path, quantize=x) for x in (None, "q8_0"))
    name = "blk.1.ffn_up_exps.weight"
    assert plain.tensors[name].dtype is MXFP4
    assert contents(quantized)[name] == contents(plain)[name]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "hy_v3"])
def test_a_drafting_head_is_kept_as_the_last_block_and_not_run(tmp_path, kind):
    assert_logits(tmp_path, saved_with_drafter(tmp_path, kind), "cpu")
    checkpoint, source = open_checkpoint(tmp_path), read_tensors(tmp_path)
    keys = {key.partition(".")[2]: value for key, value in checkpoint.metadata.items()}
    assert (keys["block_count"], keys["nextn_predict_layers"]) == (4, 1)
    ends = {name[12:-7] for name in checkpoint.tensors if name.startswith("blk.3.nextn.")}
    assert ends == {"eh_proj", "enorm", "hnorm", "shared_head_norm"}
    if kind != "hy_v3":
        norm = checkpoint.tensors["blk.3.nextn.hnorm.weight"].values()
        np.testing.assert_array_equal(norm, source["mtp.pre_fc_norm_hidden.weight"] + 1)


def test_a_config_may_name_a_drafting_head_that_was_not_saved(tmp_path):
    expected = saved_oracle(tmp_path, "qwen3_5_text")
    change_config(tmp_path, mtp_num_hidden_layers=1)
    assert_logits(tmp_path, expected, "cpu")


def test_spare_keys_and_values_of_gemma4_are_dropped(tmp_path):
    expected = saved_oracle(tmp_path, "gemma4_text")
    spare = {"model.layers.3.self_attn.k_proj.weight": np.ones((32, 48), "f4")}
    write_tensors(tmp_path, read_tensors(tmp_path) | spare)
    assert_logits(tmp_path, expected, "cpu")


def test_bert_under_the_names_of_its_first_release(tmp_path):
    expected = saved_oracle(tmp_path, "bert")
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in read_tensors(tmp_path).items()
    }
    spare = {
        "bert.embeddings.position_ids": np.arange(256),
        "cls.predictions.bias": np.ones(2, "f4"),
    }
    write_tensors(tmp_path, tensors | spare)
    assert_logits(tmp_path, expected, "cpu")


def test_bytes_in_place_of_floats_are_named(tmp_path):
    saved_oracle(tmp_path)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"model.norm.weight": np.ones(48, "u1")})
    with pytest.raises(ModelError, match=r"model\.norm\.weight has type U8, and must be F32"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", [*WITH_EXPERTS, "gemma4_text"])
def test_quantizing_spares_what_must_be_exact(ferrule, tmp_path, kind):  # noqa: F811
    folder, out = tmp_path / "model", tmp_path / "model.gguf"
    saved_oracle(folder, kind, vocab_size=VOCABULARY, hidden_size=64)
    byte_level().save(str(folder / "tokenizer.json"))
    assert ferrule("convert", folder, out, "--type", "q8_0").status == 0
    plain = open_checkpoint(folder).tensors
    for source, options in ((out, {}), (folder, {"quantize": "q8_0"})):
        for name, weight in open_checkpoint(source, **options).tensors.items():
            if any(part in name for part in ("ffn_gate_inp", "conv1d", "bias", "scale")):
                assert weight.dtype is F32, name
            elif "_exps" in name or "ssm_out" in name:
                assert weight.dtype is Q8_0, name
            np.testing.assert_array_equal(weight.data, weight.dtype.encode(plain[name].values()))
        with runtime.load(source, "cpu", strict=True, **options) as model:
            assert np.isfinite(model.logits(IDS)).all()


@pytest.mark.parametrize(
    ("kind", "key"),
    [("qwen3_moe", "norm_topk_prob"), ("hy_v3", "route_norm"), ("llama", "tie_word_embeddings")],
)
def test_a_flag_in_quotes_is_not_taken_for_true(tmp_path, kind, key):
    shutil.copytree(saved_case(kind)[0], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, **{key: "false"})
    with pytest.raises(ModelError, match=f"{key} must be true or false"):
        open_checkpoint(tmp_path)


def test_a_stated_magnitude_for_yarn(tmp_path):
    rope = ORACLES["qwen3_yarn"]["rope_parameters"] | {"attention_factor": 0.8}
    assert_logits(tmp_path, saved_oracle(tmp_path, "qwen3_yarn", rope_parameters=rope), "cpu")


def test_a_multiplier_that_transformers_ignores_is_ignored_in_a_gguf(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B has this `attn_factor`, which llama.cpp's converter renames."""
    expected = saved_oracle(tmp_path, "qwen3_yarn")
    path = write_gguf(tmp_path, added={"rope.scaling.yarn_attn_factor": 0.878})
    assert_logits(path, expected, "cpu")


@pytest.mark.parametrize(
    ("kinds", "found"), [(["dense", "sparse", "Sparse"], "'Sparse' for layer 2"), ([], "lists 0")]
)
def test_the_fault_in_a_list_of_layers_is_named(tmp_path, kinds, found):
    shutil.copytree(saved_case("hy_v3")[0], tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, mlp_layer_types=kinds)
    with pytest.raises(ModelError, match=f"mlp_layer_types must be .* {found}"):
        open_checkpoint(tmp_path)
