"""Files whose metadata or tensors do not make a model, and odd ones that do."""

import math
import re

import numpy as np
import pytest

from ferrule import ModelError, runtime
from tests.models.tiny import random_ids, write_llama


def logits(folder, **changes):
    with runtime.load(write_llama(folder / "m.gguf", **changes), "cpu", threads=1) as model:
        return model.logits(random_ids(20))


def llama(keys):
    return {f"llama.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("name", "cause"), [("mamba9", "'mamba9'.*llama"), (None, "no general.architecture")]
)
def test_unknown_architecture(tmp_path, name, cause):
    with pytest.raises(ModelError, match=rf"m\.gguf.*{cause}"):
        logits(tmp_path, metadata={"general.architecture": name})


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("block_count", None, "no llama.block_count"),
        ("block_count", 0, "block_count is 0"),
        ("block_count", 2**31 - 1, "block_count is 2147483647"),
        ("block_count", 2**24, "no tensor blk.2."),
        ("block_count", 1, "such as blk.1."),
        ("block_count", "2", "block_count is '2'"),
        ("block_count", True, "block_count is True"),
        ("context_length", -1, "context_length is -1"),
        ("embedding_length", 128, "token_embd.weight"),
        ("attention.head_count", 0, "head_count is 0"),
        ("attention.head_count_kv", 2, "blk.0.attn_k.weight"),
        ("attention.head_count_kv", [1, 2], "head_count_kv is [1, 2]"),
        ("attention.key_length", 2**24, "blk.0.attn_q.weight"),
        ("attention.value_length", 8, "blk.0.attn_v.weight"),
        ("attention.layer_norm_rms_epsilon", math.nan, "epsilon is nan"),
        ("attention.layer_norm_rms_epsilon", -1.0, "epsilon is -1"),
        ("rope.freq_base", math.inf, "freq_base is inf"),
        ("rope.freq_base", 0.0, "base 0"),
        ("rope.dimension_count", 7, "turns 7 of 32"),
        ("rope.dimension_count", 64, "turns 64 of 32"),
        ("rope.scaling.type", "longrope", "type is 'longrope'"),
        ("rope.scaling.factor", 1e-44, "scaling.factor"),
        ("expert_count", 8, "no llama.expert_used_count"),
    ],
)
def test_absurd_metadata(tmp_path, key, value, cause):
    with pytest.raises(ModelError, match=re.escape(cause)):
        logits(tmp_path, metadata=llama({key: value}))


@pytest.mark.parametrize(
    "keys",
    [
        {"attention.head_count": [2, 2], "attention.head_count_kv": [1, 1]},
        {"feed_forward_length": [64, 64], "expert_count": 0},
        {"rope.scaling.type": "none", "rope.scaling.factor": 4.0},
        {"rope.scaling.type": "linear", "rope.scaling.factor": 0.0},
        {"rope.freq_base": 10000, "rope.dimension_count": 32},
        {"context_length": 10_485_760},
    ],
)
def test_other_ways_to_say_the_same(tmp_path, keys):
    np.testing.assert_array_equal(logits(tmp_path, metadata=llama(keys)), logits(tmp_path))


def test_the_old_key_for_linear_scaling(tmp_path):
    old, new = (
        logits(tmp_path, metadata=llama({f"rope.{key}": 2.0}))
        for key in ("scale_linear", "scaling.factor")
    )
    np.testing.assert_array_equal(old, new)
    assert not np.allclose(old, logits(tmp_path), atol=1e-2)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("token_embd.weight", None),
        ("blk.1.ffn_up.weight", None),
        ("token_embd.weight", (64,)),
        ("token_embd.weight", (264, 32)),
        ("output.weight", (263, 64)),
        ("output_norm.weight", (1,)),
        ("blk.0.attn_norm.weight", (64, 64)),
        ("blk.0.attn_q.weight", (2, 32, 64)),
        ("blk.0.attn_q.bias", (1,)),
        ("blk.0.attn_output.weight", (1, 64)),
        ("blk.1.ffn_up.weight", (1, 64)),
        ("blk.1.ffn_down.weight", (1, 64)),
        ("rope_freqs.weight", (1,)),
        ("blk.0.attn_q_norm.weight", (32,)),
        ("blk.0.attn_norm.bias", (64,)),
    ],
)
def test_missing_misshapen_and_surplus_tensors(tmp_path, name, shape):
    with pytest.raises(ModelError, match=re.escape(name)):
        logits(tmp_path, tensors={name: shape and np.ones(shape, "f4")})


def test_integer_weights(tmp_path):
    with pytest.raises(ModelError, match=r"token_embd\.weight"):
        logits(tmp_path, tensors={"token_embd.weight": np.ones((264, 64), "i4")})
