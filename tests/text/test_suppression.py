"""Tokens that a model's publisher forbids it to say."""

import numpy as np
import pytest

from ferrule import ModelError, runtime
from ferrule.text import Tokenizer
from ferrule.weights import open_checkpoint
from tests.models.tiny import random_ids, write_llama
from tests.text.vocabularies import byte_metadata, ggml
from tests.weights.builders import write_folder, write_json


def test_they_are_scored_and_never_sampled_unless_the_caller_asks(tmp_path):
    prompt, greedy = random_ids(5), {"max_tokens": 1, "temperature": 0}
    with runtime.load(write_llama(tmp_path / "free.gguf"), "cpu") as model:
        logits = model.logits(prompt)
    best, second = np.argsort(-logits[-1])[:2].tolist()
    path = write_llama(tmp_path / "bound.gguf", metadata=ggml(suppress_tokens=[best, 10**6]))
    with runtime.load(path, "cpu") as model:
        np.testing.assert_array_equal(model.logits(prompt), logits)
        assert model.generate(prompt, **greedy).tokens == [second]
        assert model.generate(prompt, logit_bias={best: 0}, **greedy).tokens == [best]


def test_a_folder_lists_them_in_its_generation_config(tmp_path):
    write_json(write_folder(tmp_path) / "generation_config.json", {"suppress_tokens": [4, 3]})
    assert open_checkpoint(tmp_path).metadata["tokenizer.ggml.suppress_tokens"] == [4, 3]


def test_a_malformed_list_is_named():
    with pytest.raises(ModelError, match="suppress_tokens is not a list of int"):
        Tokenizer(byte_metadata(suppress_tokens=["a"]))
