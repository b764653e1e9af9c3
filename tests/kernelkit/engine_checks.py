"""Batches, prefixes, saved states and drafts, as every GPU backend must run them."""

import numpy as np
import pytest

from tests.engine.families import FAMILIES, SEEDED, family, load, logits_seen, scripted
from tests.models.tiny import random_ids

_OPTIONS = {"strict": True, "context": 64, "prefill_chunk": 40}
_PROMPTS = random_ids(33), random_ids(3, 1)
_REPLY = {**SEEDED, "max_tokens": 6}

_each_family = pytest.mark.parametrize(
    "name", [FAMILIES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES[1:])]
)


class EngineChecks:
    @_each_family
    def test_batches_prefixes_files_and_drafts_change_no_bit(self, name, tmp_path):
        with logits_seen() as seen:
            with load(name, self.backend, **_OPTIONS) as model:
                wholes = [ids + model.generate(ids, **_REPLY).tokens for ids in _PROMPTS]
                model.save_state(tmp_path / "state", _PROMPTS[0])
            drafts = {"speculate": "ngram", "back_off": False}
            with load(name, self.backend, **_OPTIONS, **drafts) as model:
                model.restore_state(tmp_path / "state")
                with scripted(*wholes, wrong_at=2):
                    results = model.generate_batch(_PROMPTS, **_REPLY)
        assert [result.prompt + result.tokens for result in results] == wholes
        assert results[0].stats.cached_tokens == 32
        assert all(0 < result.stats.accepted < result.stats.drafted for result in results)
        assert {len(rows) for rows in seen.values()} == {1}

    @_each_family
    def test_it_reads_a_state_that_the_cpu_saved(self, name, tmp_path):
        scored = {"max_tokens": 1, "logprobs": 264, **SEEDED}
        with load(name, **_OPTIONS) as model:
            expected = model.generate(_PROMPTS[0], **scored).logprobs[0].top
            model.save_state(tmp_path / "state", _PROMPTS[0])
        with load(name, self.backend, **_OPTIONS) as model:
            result = model.generate(model.restore_state(tmp_path / "state"), **scored)
        errors = [result.logprobs[0].top[token] - value for token, value in expected.items()]
        assert result.stats.cached_tokens == 32
        # Backends round a block format's activations each in their own way.
        assert np.std(errors) < 0.05 * np.std([*expected.values()])

    @pytest.mark.slow
    def test_a_model_that_drafts_for_itself_is_always_right(self):
        drafts = {"draft": family("attention"), "back_off": False}
        with load("attention", self.backend, **_OPTIONS, **drafts) as model:
            results = model.generate_batch(_PROMPTS, **_REPLY | {"temperature": 0})
        assert all(result.stats.accepted == result.stats.drafted > 0 for result in results)
