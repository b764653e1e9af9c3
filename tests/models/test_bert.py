"""Embeddings: pooling as sentence-transformers describes it, and a real model."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from ferrule import ModelError, runtime
from tests.cli.conftest import ferrule  # noqa: F401
from tests.models.oracles import IDS, saved_oracle, write_pooling
from tests.text.vocabularies import CORPUS
from tests.weights.builders import write_json

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [*CORPUS, "", "Hi", " ".join(CORPUS * 2)]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def embedded(source, texts, **options):
    with runtime.load(source, "cpu", threads=1, strict=True, **options) as model:
        return model.embed(texts)


@pytest.mark.parametrize(
    ("mode", "rows"),
    [("mean_tokens", slice(None)), ("cls_token", slice(1)), ("lasttoken", slice(-1, None))],
)
def test_pooling(tmp_path, mode, rows):
    states = saved_oracle(tmp_path, "bert")
    write_pooling(tmp_path, mode)
    among_others = embedded(tmp_path, [IDS[:5], IDS, IDS[7:]], kv_type="f32")
    np.testing.assert_allclose(among_others[1], unit(states[rows].mean(0)), atol=1e-5)


def test_pooling_named_by_one_key(tmp_path):
    states = saved_oracle(tmp_path, "bert")
    write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode": "cls"})
    np.testing.assert_allclose(
        embedded(tmp_path, [IDS], kv_type="f32")[0], unit(states[0]), atol=1e-5
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: write_pooling(x, "max_tokens"), "pooling by .'max_tokens'. is not supported"),
        (lambda x: write_pooling(x, "cls_token", "mean_tokens"), "pooling by .'cls', 'mean'"),
        (lambda x: write_pooling(x, "cls_token", then=["Dense"]), "module .*Dense"),
        (lambda x: (x / "1_Pooling/config.json").unlink(), "missing 1_Pooling/config.json"),
        (
            lambda x: write_json(x / "1_Pooling/config.json", {"pooling_mode_cls_token": "false"}),
            "pooling_mode_cls_token must be true or false",
        ),
        (lambda x: write_json(x / "modules.json", {}), "list of modules"),
        (
            lambda x: write_json(x / "modules.json", [{"type": "a.Pooling", "path": "../b"}]),
            "a folder beside it",
        ),
    ],
)
def test_what_would_change_the_vectors_is_refused(tmp_path, change, message):
    saved_oracle(tmp_path, "bert")
    change(tmp_path)
    with pytest.raises(ModelError, match=message):
        runtime.load(tmp_path, "cpu")


@pytest.fixture(scope="module")
def expected():
    """The model's own recipe: the mean of the last states, scaled to length 1."""
    oracle, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    with torch.no_grad():
        states = [oracle(**tokenizer(text, return_tensors="pt"))[0][0] for text in TEXTS]
    return unit(np.stack([rows.mean(0).numpy() for rows in states]))


def test_a_real_model(expected):
    assert (embedded(MINILM, TEXTS) * expected).sum(1).min() > 0.999


def test_a_real_model_converted(ferrule, tmp_path, expected):  # noqa: F811
    out = tmp_path / "model.gguf"
    assert ferrule("convert", MINILM, out, "--type", "f16").status == 0
    assert (embedded(out, TEXTS) * expected).sum(1).min() > 0.999
