"""Log probabilities are the model's own, before any option."""

import numpy as np
import pytest

from ferrule import InputError
from tests.engine.families import FAMILIES, SEEDED, load
from tests.models.tiny import VOCABULARY, random_ids


def assert_match(entries, rows, tokens, top):
    rows = rows.astype(float) - np.logaddexp.reduce(rows.astype(float), 1, keepdims=True)
    assert [entry.token for entry in entries] == tokens
    for entry, row in zip(entries, rows, strict=True):
        assert list(entry.top) == np.argsort(-row, kind="stable")[:top].tolist()
        found = [entry.logprob, *entry.top.values()]
        np.testing.assert_allclose(found, row[[entry.token, *entry.top]], atol=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_of_replies_and_of_prompts_that_are_already_cached(name):
    prompts = [random_ids(length, length) for length in (300, 1, 2, 129)]
    options = {"max_tokens": 6, "logit_bias": {97: 4}, "repeat_penalty": 2, **SEEDED}
    with load(name, speculate="ngram", back_off=False) as model:
        plain = model.generate_batch(prompts, **options)
        results = model.generate_batch(prompts, logprobs=3, prompt_logprobs=1, **options)
        for ids, result, expected in zip(prompts, results, plain, strict=True):
            assert result.tokens == expected.tokens
            assert expected.logprobs == expected.prompt_logprobs == []
            rows = model.logits(ids + result.tokens)
            assert_match(result.prompt_logprobs, rows[: len(ids) - 1], ids[1:], 1)
            assert_match(result.logprobs, rows[len(ids) - 1 : -1], result.tokens, 3)


def test_scoring_a_full_context_with_no_reply():
    ids = random_ids(64)
    with load("attention", context=64, prefill_chunk=21) as model:
        result = model.generate(ids, prompt_logprobs=True)
        assert (result.tokens, result.finish_reason) == ([], "length")
        assert_match(result.prompt_logprobs, model.logits(ids)[:-1], ids[1:], 0)


def test_the_pieces_of_a_stream_join_up():
    with load("attention") as model:
        pieces = [*model.generate([1], stream=True, max_tokens=40, logprobs=1000, **SEEDED)]
        with pytest.raises(InputError, match="logprobs must be an integer from 0 to 1024"):
            model.generate([1], logprobs=-1)
    result = pieces[-1].result
    assert [token for piece in pieces for token in piece.tokens] == result.tokens
    assert [entry for piece in pieces for entry in piece.logprobs] == result.logprobs
    assert len(result.logprobs[0].top) == VOCABULARY
