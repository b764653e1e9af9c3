"""PEFT folders, against the logits that peft gives."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule import runtime
from ferrule.errors import ModelError
from ferrule.weights import open_checkpoint
from ferrule.weights.peft import _alphas, read_peft
from ferrule.weights.settings import Settings
from tests.models.adapters import peft_case, saved_peft
from tests.models.configs import ORACLES
from tests.models.files import fusing, write_gguf
from tests.models.oracles import FUSED, assert_logits, saved_case, saved_oracle

_QUICK = {"llama", "qwen3_5_moe_text", "gpt_oss", "gemma4_moe"}
_CASES = [
    pytest.param(x, marks=[] if x in _QUICK else pytest.mark.slow) for x in ORACLES if x != "bert"
]
_WEIGHTS = "adapter_model.safetensors"


def as_gguf(base, tmp_path, *change):
    return write_gguf(shutil.copytree(base, tmp_path / "base"), *change)


@pytest.mark.parametrize("case", _CASES)
def test_a_folder_adapts_a_gguf(case, tmp_path):
    base, folder, expected = peft_case(case)
    assert_logits(as_gguf(base, tmp_path), expected, "cpu", lora=folder, steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("case", [x for x in ORACLES if x != "bert"])
def test_a_folder_adapts_safetensors_on_a_group(case):
    base, folder, expected = peft_case(case)
    assert_logits(base, expected, "meta", devices=["cpu"] * 2, lora=folder, steps=3)


@pytest.mark.parametrize("rslora", [False, True])
def test_patterns_and_both_ends_of_a_tied_model(rslora, tmp_path):
    saved_oracle(base := tmp_path / "base", tie_word_embeddings=True)
    expected = saved_peft(
        base,
        tmp_path / "lora",
        target_modules=["embed_tokens", "lm_head", "k_proj", "up_proj"],
        rank_pattern={"k_proj": 7},
        alpha_pattern={r"1\.mlp\.up_proj": 11, "p_proj": 99},
        use_rslora=rslora,
    )
    assert_logits(base, expected, "cpu", lora=tmp_path / "lora")


def test_the_first_pattern_that_ends_a_name_gives_its_alpha(tmp_path):
    patterns = {"1.up": 1, r"[12]\..*": 2, "l.2.up": 3, "up": 4, "own": 5}
    expected = {"l.1.up": 1, "l.1.down": 2, "l.2.up": 2, "l.11.up": 4, "l.3.down": 8}
    assert _alphas(Settings(tmp_path, {"alpha_pattern": patterns}), expected) == expected


def test_a_base_without_its_experts_scales_takes_them_for_1():
    source, folder, _ = peft_case("gemma4_moe")
    base, name = open_checkpoint(source), "blk.0.ffn_down_exps"
    others = {key: x for key, x in base.tensors.items() if key != f"{name}.scale"}
    scaled, plain = (
        read_peft(folder, x).pairs[f"{name}.weight"].b.values()
        for x in (base, replace(base, tensors=others))
    )
    np.testing.assert_array_equal(
        plain * base.tensors[f"{name}.scale"].values().reshape(-1, 1, 1), scaled
    )


def test_some_parts_of_a_fused_matrix(tmp_path):
    base, _ = saved_case("llama")
    expected = saved_peft(base, tmp_path / "lora", target_modules=["q_proj", "v_proj"])
    fused = as_gguf(base, tmp_path, fusing("attn_qkv", "attn_q", "attn_k", "attn_v"))
    assert_logits(fused, expected, "cpu", lora=tmp_path / "lora")


@pytest.mark.slow
def test_a_fused_delta_net(tmp_path):
    fused, _ = saved_case(FUSED)
    expected = saved_peft(fused.parent, tmp_path)
    assert_logits(fused, expected, "cpu", lora=tmp_path)


def test_an_adapter_for_each_expert(tmp_path):
    """As peft saved them while transformers had a module for each."""
    base, folder, expected = peft_case("qwen3_5_moe_text")
    tensors = load_file(shutil.copytree(folder, tmp_path / "lora") / _WEIGHTS)
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        a, b = tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))
        roles = ["down_proj"] if a.shape[1] == 32 else ["gate_proj", "up_proj"]
        for expert in range(6):
            for role, rows in zip(roles, np.split(b[:, expert::6], len(roles)), strict=True):
                module = f"{name.partition('.experts.')[0]}.experts.{expert}.{role}"
                tensors[f"{module}.lora_A.weight"] = np.split(a, 6)[expert].copy()
                tensors[f"{module}.lora_B.weight"] = rows.copy()
    save_file(tensors, tmp_path / "lora" / _WEIGHTS)
    assert_logits(base, expected, "cpu", lora=tmp_path / "lora", steps=2)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"lora_alpha": "many"},
        *({"alpha_pattern": {x: 2}} for x in ("(", "a{4294967296}", "(" * 5000 + ")" * 5000)),
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_is_refused_by_name(change, tmp_path):
    base, folder, _ = peft_case("llama")
    file = shutil.copytree(folder, tmp_path / "lora") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ModelError, match=f"adapter_config.json: {next(iter(change))}"):
        runtime.load(base, "cpu", lora=file.parent)


@pytest.mark.parametrize(
    ("added", "cause"),
    [
        ({"lm_head.weight": (50, 48)}, "is no LoRA's"),
        ({"lm_head.lora_A.weight": (2, 48)}, "lm_head needs a lora_A and a lora_B"),
        ({"eye.lora_A.weight": (2, 48), "eye.lora_B.weight": (5, 2)}, "adapts eye.*no place"),
        ({"lm_head.lora_A.weight": (2, 48), "lm_head.lora_B.weight": (51, 2)}, r"\[51, 2\]"),
    ],
)
def test_a_tensor_is_refused_by_name(added, cause, tmp_path):
    base, folder, _ = peft_case("llama")
    file = shutil.copytree(folder, tmp_path / "lora") / _WEIGHTS
    more = {f"base_model.model.{name}": np.ones(x, np.float32) for name, x in added.items()}
    save_file(load_file(file) | more, file)
    with pytest.raises(ModelError, match=cause):
        runtime.load(base, "cpu", lora=file.parent)
