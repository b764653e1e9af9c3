"""`embed`: pooling, batching and refusals. tests/models compares encoders with transformers."""

import numpy as np
import pytest

from ferrule import ContextError, InputError, ModelError, runtime
from tests.models.tiny import random_ids, write_llama

TEXTS = [random_ids(length, length) for length in (5, 70, 1, 20, *[3] * 40)]


def embedded(tmp_path, texts, pooling=None, **options):
    metadata = {"llama.pooling_type": pooling} if pooling else {}
    path = write_llama(tmp_path / f"{pooling}.gguf", metadata=metadata)
    with runtime.load(path, "cpu", threads=1, deterministic=True, **options) as model:
        return model.embed(texts)


@pytest.mark.parametrize("pooling", [None, 1, 2, 3])
def test_a_vector_is_the_same_alone_in_a_batch_or_in_chunks(tmp_path, pooling):
    together = embedded(tmp_path, TEXTS, pooling, prefill_chunk=32)
    assert (together.shape, together.dtype) == ((len(TEXTS), 64), np.float32)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, rtol=1e-6)
    for at in (0, 1, 43):
        np.testing.assert_array_equal(embedded(tmp_path, [TEXTS[at]], pooling)[0], together[at])


def test_a_decoder_gives_its_last_token_unless_the_file_says(tmp_path):
    text = TEXTS[0]
    first, last, usual = (embedded(tmp_path, [text], pooling) for pooling in (2, 3, None))
    np.testing.assert_array_equal(usual, last)
    np.testing.assert_array_equal(first, embedded(tmp_path, [text[:1]]))
    assert not np.allclose(first, last, atol=0.01)


def test_text_is_tokenized_and_no_texts_give_no_rows(model):
    np.testing.assert_array_equal(model.embed(["a b"]), model.embed([model.tokenize("a b")]))
    assert model.embed([]).shape == (0, 64)


def test_refusals(model, tmp_path):
    with pytest.raises(InputError, match="a list of texts"):
        model.embed("one")
    with pytest.raises(InputError, match=r"texts\[1\]: The prompt is empty"):
        model.embed([[1], []])
    with pytest.raises(ContextError, match=r"texts\[1\] is longer than the context of 4 tokens"):
        embedded(tmp_path, ["a", "a b c d e f"], context=4)
    with pytest.raises(ModelError, match="pooling_type is 4"):
        embedded(tmp_path, [[1]], 4)


def test_a_decoder_that_was_trained_to_look_ahead_is_refused(tmp_path):
    path = write_llama(tmp_path / "m.gguf", metadata={"llama.attention.causal": False})
    with pytest.raises(ModelError, match=r"attention\.causal is False"):
        runtime.load(path, "cpu")
