"""Drafts change no answer: right, wrong, or wrong part of the way."""

import numpy as np
import pytest

from ferrule import InputError, ModelError, runtime
from ferrule.engine.drafting.drafter import Ask
from tests.engine.families import (
    FAMILIES,
    LETTERS,
    SEEDED,
    family,
    load,
    logits_seen,
    scripted,
    steps_of,
)
from tests.engine.steps import held, pools
from tests.models.tiny import random_ids, write_llama

EAGER = {"speculate": "ngram", "back_off": False}
PROMPTS = [random_ids(27), random_ids(3, 1)]


def wholes(results):
    return [result.prompt + result.tokens for result in results]


@pytest.mark.parametrize("name", FAMILIES)
def test_scripted_drafts_up_to_a_full_context(name):
    """Past the fourth token of a draft a recurrent model has no snapshot, and reads them again."""
    with logits_seen() as seen:
        with load(name, context=100) as model:
            expected = wholes(model.generate_batch(PROMPTS, **SEEDED))
        with load(name, context=100, n_max=9, **EAGER) as model:
            for wrong_at in (None, 0, 1, 3, 4, 8):
                with scripted(*expected, wrong_at=wrong_at):
                    results = model.generate_batch(PROMPTS, **SEEDED)
                assert wholes(results) == expected
                for stats in (result.stats for result in results):
                    share = 1 if wrong_at is None else wrong_at / 9
                    assert stats.accepted / stats.drafted == pytest.approx(share, abs=0.1)
                assert not held(model)
    assert {len(rows) for rows in seen.values()} == {1}


def test_an_always_wrong_drafter_on_a_recurrent_model_with_a_grammar_and_penalties():
    options = {
        "seed": 3,
        "regex": r"([a-f]{2,5}[0-9], ){12}end",
        "repeat_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.2,
        "logprobs": 2,
    }
    with load("recurrent") as model:
        expected = model.generate(PROMPTS[0], **options)
    assert expected.text.endswith("end") and len(expected.tokens) > 60
    padded = [*wholes([expected])[0], *[257] * 20]
    with load("recurrent", **EAGER) as model:
        for wrong_at in (0, 5, None):
            with scripted(padded, wrong_at=wrong_at):
                result = model.generate(PROMPTS[0], **options)
            assert (result.text, result.logprobs) == (expected.text, expected.logprobs)
            assert result.stats.drafted and bool(result.stats.accepted) == (wrong_at != 0)


@pytest.mark.parametrize("name", FAMILIES)
def test_nothing_is_accepted_past_a_stop(name):
    letters = {**LETTERS, "max_tokens": 30}
    with load(name) as model:
        whole = model.generate(PROMPTS[0], **letters)
        expected = model.generate(PROMPTS[0], stop=whole.text[8:11], **letters)
    with load(name, **EAGER) as model, scripted(*wholes([whole])):
        result = model.generate(PROMPTS[0], stop=whole.text[8:11], **letters)
        assert (result.text, result.tokens) == (expected.text, expected.tokens)
        assert result.stats.accepted == len(result.tokens) - 1


@pytest.mark.parametrize("options", [{}, {"backend": "meta", "devices": ["cpu"] * 2}], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_drafts_for_itself_is_always_right(name, options):
    greedy = {"temperature": 0, "ignore_eos": True}
    with load(name, context=100, **options) as model:
        expected = wholes(model.generate_batch(PROMPTS, **greedy))
    with load(name, context=100, draft=family(name), back_off=False, **options) as model:
        for _ in ("cold", "warm"):
            results = model.generate_batch([*PROMPTS, expected[0][:70]], **greedy)
            assert wholes(results) == [*expected, expected[0]]
            assert all(r.stats.accepted == r.stats.drafted > 15 for r in results)


@pytest.mark.parametrize("small", FAMILIES)
def test_a_draft_model_has_its_own_logits_after_any_rejection(small, monkeypatch):
    seen, extend = {}, Ask.extend

    def record(ask, logits, ids=None):
        seen[(*ask.track.sequence.ids, *ask.tokens)] = logits.tobytes()
        return extend(ask, logits, ids)

    monkeypatch.setattr(Ask, "extend", record)
    with load(small, draft=family(small), n_max=5, back_off=False, prefill_chunk=20) as model:
        results = model.generate_batch(PROMPTS, max_tokens=45, **SEEDED | {"top_k": 2})
        assert not held(model)
    assert all(0 < result.stats.accepted < result.stats.drafted for result in results)
    with load(small) as model:
        for ids in list(seen)[::7]:
            assert model.logits(ids)[-1].tobytes() == seen[ids]


@pytest.mark.parametrize("kind", ["ngram", "ngram-mod", "draft"])
def test_drafts_keep_to_their_bounds(kind):
    options = {"draft": family("attention"), "p_min": 0.04} if kind == "draft" else {}
    with load("attention", speculate=kind, n_min=2, n_max=6, back_off=False, **options) as model:
        with steps_of(model) as steps:
            for _ in range(2):
                model.generate([1], max_tokens=200, temperature=0, ignore_eos=True)
        lengths = {count - 1 for ((_, count),) in steps}
        assert {0} < lengths <= {0, 2, 3, 4, 5, 6}


def test_p_min_of_1_stops_every_draft():
    with load("attention", draft=family("attention"), p_min=1, back_off=False) as model:
        assert model.generate([1], max_tokens=20, **SEEDED).stats.drafted == 0


def drafted(model, ids, length=5):
    engine = model._engine
    with engine.seats.borrowed(ids, 0) as seat:
        engine.drafter.observe(seat.track, range(len(ids) - 1), None)
        engine.drafter.draft([ask := engine.drafter.ask(seat.track, length, None)])
    return ask.tokens


def test_lookup_copies_from_the_longest_match():
    with load("attention", **EAGER) as model:
        assert drafted(model, [9, 1, 2, 3, 4, 5, 8, 1, 2, 3, 6, 9, 1, 2, 3], 2) == [4, 5]
        assert drafted(model, [1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3], 2) == [5, 1]
        assert drafted(model, [1, 2, 1, 2, 1]) == [2, 1, 2, 1, 2]
        assert drafted(model, [1, 2, 3, 4, 2, 3]) == drafted(model, [1]) == []


def test_the_shared_table_serves_other_sequences_and_holds_only_final_tokens():
    with load("attention", speculate="ngram-mod", back_off=False) as model:
        ids = wholes([model.generate(random_ids(30), max_tokens=60, **SEEDED)])[0]
        assert drafted(model, [7, *ids[10:34]]) == ids[34:39]
        assert drafted(model, ids[10:33]) == []
        other = model.generate(ids[:40], max_tokens=30, logit_bias={ids[43]: -np.inf}, **SEEDED)
        assert other.stats.accepted < other.stats.drafted
        table = np.array(model._engine.drafter._table)
    expected = np.zeros_like(table)
    for sequence in (ids, [7, *ids[10:34]], *wholes([other])):
        for at in range(24, len(sequence)):
            digest = 0
            for token in sequence[at - 24 : at]:
                digest = (digest * 6364136223846793005 + token) % 2**64
            expected[digest % len(table)] = sequence[at] + 1
    np.testing.assert_array_equal(table, expected)


def test_a_fit_counts_every_snapshot():
    with load("recurrent", prefix_cache=False, n_max=12, **EAGER) as model:
        whole = wholes([model.generate([1], max_tokens=50, **SEEDED)])[0]
        with scripted(whole, wrong_at=6):
            model.generate([1], max_tokens=50, **SEEDED)
        assert len(pools(model)["states"]) == pools(model)["states"].fitted == 5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculate": "medusa"}, "speculate must be one of ngram,"),
        ({"speculate": "draft"}, "needs draft"),
        ({"speculate": "ngram", "draft": "x"}, "takes no draft"),
        ({"draft": 3}, "draft must be a model"),
        ({"n_max": 3}, "needs speculate or draft"),
        ({"speculate": "ngram", "n_max": 65}, "n_max must be an integer from 1 to 64"),
        ({"speculate": "ngram", "n_min": 4, "n_max": 3}, "n_min must be an integer from 0 to 3"),
        ({"speculate": "ngram", "p_min": 2}, "p_min must be"),
        ({"speculate": "ngram", "verify": "trust"}, "verify must be one of match, rejection"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(InputError, match=cause):
        load("attention", **options)


def test_a_draft_model_with_other_tokens_is_refused(tmp_path):
    with load("attention") as model:
        tokens = list(model.info.metadata["tokenizer.ggml.tokens"])
    tokens[64], tokens[65] = tokens[65], tokens[64]
    other = write_llama(tmp_path / "m.gguf", metadata={"tokenizer.ggml.tokens": tokens})
    with pytest.raises(
        ModelError, match=r"cannot draft for .*: its token 64 is b'b', and not b'a'"
    ):
        runtime.load(family("attention"), "cpu", draft=other)
