"""Random heads change no answer, whatever the target, and keep to the bounds of a draft."""

import functools

import numpy as np
import pytest

from ferrule import ModelError
from ferrule.engine.request import Request
from tests.drafters.recording import (
    SEEDED,
    TOLERANCE,
    load,
    mostly_right,
    prompt,
    recorded,
    worst_error,
)
from tests.drafters.targets import WITH_MTP
from tests.models.configs import ORACLES

KINDS = "mtp", "eagle3", "dflash", "dflash2_options"
_QUICK = "llama", "gemma4_text", "qwen3_5_text"
"""Between them they have plain attention, windows, recurrent states and M-RoPE."""
DECODERS = [
    pytest.param(kind, marks=[] if kind in _QUICK else pytest.mark.slow)
    for kind in ORACLES
    if kind != "bert"
]
EACH_KIND = [("hy_v3", "mtp"), *(("gemma3_text", head) for head in KINDS[1:])]


@functools.cache
def plain_reply(kind, context):
    with load(kind, context=context) as model:
        return list(model.generate(prompt(context - 20), **SEEDED).tokens)


def check_to_a_full_context(kind, head, context=64, **options):
    ids, expected = prompt(context - 20), plain_reply(kind, context)
    steer = mostly_right(ids + expected)
    with load(kind, head, context=context, **options) as model, recorded(steer) as rounds:
        result = model.generate(ids, **SEEDED)
    assert list(result.tokens) == expected
    assert len(ids + expected) >= context
    assert 0 < result.stats.accepted < result.stats.drafted
    assert worst_error([*rounds][-2:], kind, head, candidates="devices" in options) < TOLERANCE


@pytest.mark.parametrize("head", KINDS)
@pytest.mark.parametrize("kind", DECODERS)
def test_each_head_with_each_architecture(kind, head):
    if head == "mtp" and kind not in WITH_MTP:
        with pytest.raises(ModelError, match="has no MTP head"):
            load(kind, head)
    else:
        check_to_a_full_context(kind, head)


@pytest.mark.parametrize(
    ("kind", "head"), [("hy_v3", "mtp"), ("llama", "eagle3"), ("llama", "dflash2")]
)
def test_on_a_group(kind, head):
    check_to_a_full_context(kind, head, backend="meta", devices=["cpu"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize(
    ("kind", "head"), [*EACH_KIND, ("qwen3_5_moe_text", "mtp"), ("qwen3_5_text", "eagle3_options")]
)
def test_on_a_group_with_windows_experts_and_states(kind, head, members):
    check_to_a_full_context(kind, head, backend="meta", devices=["cpu"] * members)


@pytest.mark.parametrize("chunk", [pytest.param(1, marks=pytest.mark.slow), 2, 17])
@pytest.mark.parametrize(("kind", "head"), EACH_KIND)
def test_with_steps_too_short_for_a_whole_draft(kind, head, chunk):
    with load(kind, head, context=50, prefill_chunk=chunk) as model:
        results = model.generate_batch([prompt(30)] * 3, **SEEDED)
    assert [list(result.tokens) for result in results] == [plain_reply(kind, 50)] * 3
    assert any(result.stats.drafted for result in results) or chunk < 17


@pytest.fixture
def lengths(monkeypatch):
    """Those of the drafts that the target checks."""
    seen, advance = set(), Request.advance

    def noting(request, logits, ids, draft):
        seen.add(len(draft.tokens))
        return advance(request, logits, ids, draft)

    monkeypatch.setattr(Request, "advance", noting)
    return seen


@pytest.mark.parametrize(("kind", "head"), EACH_KIND)
def test_a_draft_ends_before_its_first_unlikely_token(kind, head, lengths):
    def chances(rounds):
        return [[1 / np.exp(row - row.max()).sum() for row in x.rows] for x in rounds]

    with load(kind, head, n_max=4) as model, recorded() as rounds:
        model.generate(prompt(5), max_tokens=40, **SEEDED)
    p_min = float(np.quantile(np.concatenate(chances(rounds)), 0.3))
    lengths.clear()
    with load(kind, head, n_min=2, n_max=4, p_min=p_min) as model, recorded() as rounds:
        model.generate(prompt(5), max_tokens=40, **SEEDED)
    for x, each in zip(rounds, chances(rounds), strict=True):
        assert len(x.tokens) == sum(chance >= p_min for chance in each)
    assert {len(x.tokens) for x in rounds} >= {0, 1, 4}
    assert {0, 4} <= lengths <= {0, 2, 3, 4}


def test_a_block_bounds_both_n_min_and_n_max(lengths):
    with load("llama", "dflash", n_min=9, n_max=12) as model:
        model.generate(prompt(5), max_tokens=12, **SEEDED)
    assert lengths == {0, 5}
