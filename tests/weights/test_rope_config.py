import numpy as np
import pytest

from ferrule import ModelError
from ferrule.weights import open_checkpoint
from tests.weights.builders import CONFIG, write_folder

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope_keys(folder, **config):
    metadata = open_checkpoint(write_folder(folder, **config)).metadata
    return {key[11:]: value for key, value in metadata.items() if key.startswith("llama.rope.")}


def oracle(parameters):
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    return LlamaRotaryEmbedding(LlamaConfig.from_dict(CONFIG | {"rope_parameters": parameters}))


@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        ("linear", {"factor": 2}, {"factor": 2.0, "original_context_length": 256}),
        ("yarn", ORIGINAL, {"factor": 4.0, "original_context_length": 64}),
        (
            "yarn",
            ORIGINAL | {"factor": 3, "attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2},
            {"factor": 3.0, "original_context_length": 64}
            | {"attn_factor": float(np.float32(1.5 / (1 + 0.1 * np.log(3))))}
            | {"yarn_beta_fast": 16.0, "yarn_beta_slow": 2.0},
        ),
    ],
)
def test_both_config_forms_give_the_same_keys(tmp_path, kind, given, expected):
    old = rope_keys(tmp_path / "old", rope_theta=500, rope_scaling=given | {"type": kind})
    new = rope_keys(tmp_path, rope_parameters=given | {"rope_type": kind, "rope_theta": 500})
    scaling = {f"scaling.{key}": value for key, value in (expected | {"type": kind}).items()}
    assert old == new == {"freq_base": 500.0, "dimension_count": 16} | scaling


def test_llama3_slows_only_the_long_waves(tmp_path):
    checkpoint = open_checkpoint(write_folder(tmp_path, rope_scaling=LLAMA3 | ORIGINAL))
    divisors = checkpoint.tensors["rope_freqs.weight"].values()
    assert "llama.rope.scaling.type" not in checkpoint.metadata
    assert divisors[0] == 1 < divisors[1] < divisors[2] < 8
    assert divisors[3:].tolist() == [8] * 5


@pytest.mark.slow
def test_llama3_divisors_match_transformers(tmp_path):
    parameters = LLAMA3 | ORIGINAL | {"rope_theta": 500.0}
    tensors = open_checkpoint(write_folder(tmp_path, rope_parameters=parameters)).tensors
    frequencies = 500.0 ** (-np.arange(8) / 8) / tensors["rope_freqs.weight"].values()
    np.testing.assert_allclose(frequencies, oracle(parameters).inv_freq.numpy(), rtol=1e-5)


@pytest.mark.slow
def test_yarn_mscale_matches_transformers(tmp_path):
    parameters = ORIGINAL | {"rope_type": "yarn", "factor": 4.0, "mscale": 2, "mscale_all_dim": 1}
    multiplier = rope_keys(tmp_path, rope_parameters=parameters)["scaling.attn_factor"]
    magnitude = multiplier * (1 + 0.1 * np.log(4))
    assert magnitude == pytest.approx(oracle(parameters).attention_scaling)


def test_a_scaling_added_by_hand_does_not_drop_the_base(tmp_path):
    added = {"rope_type": "yarn", "factor": 4.0}
    with pytest.raises(ModelError, match="Move the keys of rope_scaling into rope_parameters"):
        rope_keys(tmp_path, rope_parameters={"rope_theta": 1e6}, rope_scaling=added)
