"""Each head's scores, as the engine drives it, against a reference that has no cache."""

import numpy as np
import pytest

from ferrule import runtime
from tests.drafters.files import HEADS, VOCABULARY, WIDTH
from tests.drafters.recording import (
    SEEDED,
    TOLERANCE,
    load,
    mostly_right,
    prompt,
    recorded,
    worst_error,
)
from tests.drafters.targets import WITH_MTP, target

PAIRS = [*((kind, "mtp") for kind in WITH_MTP), *(("llama", head) for head in HEADS)]
EACH_KIND = [
    ("qwen3_5_text", "mtp"),
    ("gemma3_text", "eagle3"),
    ("qwen3_5_text", "dflash2_options"),
]


def replies(model, prompts, count):
    results = model.generate_batch(prompts, max_tokens=count, **SEEDED)
    return results, [ids + list(x.tokens) for ids, x in zip(prompts, results, strict=True)]


@pytest.mark.parametrize(("kind", "head"), PAIRS)
def test_after_a_chunked_prompt_and_drafts_that_fail_at_each_place(kind, head):
    prompts = [prompt(45)]
    with load(kind) as plain:
        _, texts = replies(plain, prompts, 30)
    with load(kind, head, prefill_chunk=20) as model, recorded(mostly_right(*texts)) as rounds:
        assert replies(model, prompts, 30)[1] == texts
    assert {*np.diff([len(x.ids) for x in rounds])} >= {1, 2, 3, 4}
    assert worst_error(rounds, kind, head) < TOLERANCE


@pytest.mark.parametrize(("kind", "head"), EACH_KIND)
def test_in_a_batch(kind, head):
    """A prompt that ends a page has had its last position stored before the first draft."""
    prompts = [prompt(length, seed) for seed, length in enumerate([1, 32, 13, 30, 2])]
    with load(kind) as plain:
        _, texts = replies(plain, prompts, 9)
    with load(kind, head, prefill_chunk=40) as model, recorded(mostly_right(*texts)) as rounds:
        assert replies(model, prompts, 9)[1] == texts
    assert {tuple(x.ids[:1]) for x in rounds} == {tuple(ids[:1]) for ids in prompts}
    assert worst_error(rounds, kind, head) < TOLERANCE


@pytest.mark.parametrize(("kind", "head"), EACH_KIND)
def test_from_a_reused_prefix(kind, head):
    """The last prompt has the first's pages, and another token after them."""
    first = prompt(70)
    with load(kind, head) as model:
        model.generate(first, max_tokens=6, **SEEDED)
        with recorded() as rounds:
            cached = [
                model.generate(ids, max_tokens=4, **SEEDED).stats.cached_tokens
                for ids in (first[:65], first[:66] + prompt(9, 1), first[:64] + prompt(3, 2))
            ]
    assert cached == [64, 64, 64 if head.startswith("dflash") else 32]
    assert worst_error(rounds, kind, head) < TOLERANCE


@pytest.mark.parametrize(("kind", "head"), EACH_KIND)
def test_after_a_long_pause_in_drafting(kind, head, monkeypatch):
    with load(kind, head) as model, recorded() as rounds:
        steps = iter(range(1000))
        allows = "ferrule.engine.drafting.governor.Governor.allows"
        monkeypatch.setattr(allows, lambda *_: next(steps) in (2, 25, 70, 73))
        model.generate(prompt(3), max_tokens=80, **SEEDED)
    assert len(rounds) == 4
    assert worst_error(rounds, kind, head) < TOLERANCE


@pytest.mark.parametrize(("kind", "head"), EACH_KIND)
def test_drafts_that_are_drawn_for_rejection_sampling(kind, head):
    with load(kind, head, verify="rejection") as model, recorded() as rounds:
        model.generate(prompt(5), max_tokens=8, **SEEDED)
    picks = [(token, row) for x in rounds for token, row in zip(x.tokens, x.rows, strict=True)]
    assert all(np.isfinite(row[token]) for token, row in picks)
    assert any(token != row.argmax() for token, row in picks)
    assert worst_error(rounds, kind, head) < TOLERANCE


def test_an_mtp_head_with_its_own_embeddings_and_output(tmp_path):
    tables = np.random.default_rng(0).normal(0, 0.2, (2, VOCABULARY, WIDTH)).astype("f4")
    names = "blk.3.nextn.embed_tokens.weight", "blk.3.nextn.shared_head_head.weight"
    contents = target("hy_v3").contents.changed(tensors=zip(names, tables, strict=True))
    options = {"speculate": "mtp", "back_off": False, "kv_type": "f32"}
    path = contents.write(tmp_path / "own.gguf")
    with runtime.load(path, "cpu", **options) as model, recorded() as rounds:
        model.generate(prompt(5), max_tokens=5, **SEEDED)
    assert worst_error(rounds, "hy_v3", "mtp", contents) < TOLERANCE


def test_an_mtp_head_in_safetensors():
    options = {"speculate": "mtp", "back_off": False, "kv_type": "f32"}
    folder = target("qwen3_5_text").path.with_suffix("")
    with runtime.load(folder, "cpu", **options) as model, recorded() as rounds:
        model.generate(prompt(5), max_tokens=5, **SEEDED)
    assert worst_error(rounds, "qwen3_5_text", "mtp") < TOLERANCE


def test_the_layer_after_the_last_is_the_output_before_its_norm(tmp_path):
    contents = HEADS["eagle3"].changed({"target_layers": [2, 0, 1]})
    path = contents.write(tmp_path / "head.gguf")
    with load("gpt_oss", "eagle3", draft=path) as model, recorded() as rounds:
        model.generate(prompt(5), max_tokens=5, **SEEDED)
    assert worst_error(rounds, "gpt_oss", "eagle3", contents) < TOLERANCE
