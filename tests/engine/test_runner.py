"""Chunks, threads, batches and pages never show in the results."""

import math

import numpy as np
import pytest

from ferrule import InputError, runtime
from ferrule.engine import runner
from tests.engine.steps import calls_in_a_step, held, pools
from tests.models.tiny import END, VOCABULARY, random_ids, write_llama

WEIGHTS = {"float": ("f32", "f16", "bf16"), "q8_0": ("q8_0",), "k": ("q4_k", "q5_k", "q6_k")}


@pytest.mark.parametrize("kv_type", ["f32", "f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_same_bits_for_any_chunk_and_thread_count(tmp_path, weights, kv_type):
    path = write_llama(tmp_path / "m.gguf", WEIGHTS[weights], width=256, head_dim=64)

    def logits(chunk, threads):
        options = {"prefill_chunk": chunk, "threads": threads, "kv_type": kv_type}
        with runtime.load(path, "cpu", deterministic=True, **options) as model:
            return model.logits(random_ids(290))

    expected = logits(512, 1)
    assert np.isfinite(expected).all()
    assert expected.std(0).min() > 0.01
    for chunk, threads in [(1, 1), (2, 2), (7, 3), (16, 2), (17, 7), (512, 3), (512, 7)]:
        assert logits(chunk, threads).tobytes() == expected.tobytes(), (chunk, threads)


@pytest.mark.parametrize("chunk", [1, 7, 17, 512])
def test_generation_sees_the_same_bits_alone_or_in_a_batch(tmp_path, monkeypatch, chunk):
    seen, pick = {}, "ferrule.engine.sampler.Sampler.pick"

    def record(sampler, logits, history):
        seen[tuple(history)] = logits.tobytes()
        return int(logits.argmax())

    monkeypatch.setattr(pick, record)
    path = write_llama(tmp_path / "m.gguf", ("q8_0",))
    prompts = [random_ids(length, length) for length in (600, 1, 33, 300, *range(2, 40))]
    with runtime.load(path, "cpu", threads=1, deterministic=True, prefill_chunk=chunk) as model:
        results = model.generate_batch(prompts, max_tokens=4, ignore_eos=True)
    assert len(seen) == 4 * len({tuple(prompt) for prompt in prompts})
    with runtime.load(path, "cpu", threads=1, deterministic=True) as model:
        for prompt, result in zip(prompts, results, strict=True):
            ids = prompt + result.tokens
            alone = model.logits(ids)
            for end in range(len(prompt), len(ids)):
                assert seen[tuple(ids[:end])] == alone[end - 1].tobytes()


def test_a_decode_step_makes_the_same_calls_at_any_depth(tmp_path):
    def calls(layers):
        path = write_llama(tmp_path / f"{layers}.gguf", layers=layers, text=False)
        with runtime.load(path, "cpu", threads=1) as model:
            return calls_in_a_step(model)

    assert 0 < calls(2) == calls(16)


def test_the_cache_grows_without_a_new_plan(model, monkeypatch):
    ids, pages = random_ids(2500), pools(model)["pages"]
    before = len(pages)
    start = model.logits(ids[:256])
    monkeypatch.setattr(runner, "step_graph", lambda *_: pytest.fail("planned again"))
    while_growing = model.logits(ids)
    assert len(pages) > 2 * before
    np.testing.assert_array_equal(while_growing[:256], start)
    np.testing.assert_array_equal(while_growing, model.logits(ids))


def test_pages_come_back_after_every_ending(model):
    prompt = random_ids(100)
    letter = model.tokenize("a")[0]
    for options in (
        {"max_tokens": 3},
        {"logit_bias": {END: 100}},
        {"logit_bias": {letter: 100}, "stop": "aa"},
    ):
        model.generate_batch([prompt] * 3, **options)
        assert held(model) == 0
    model.logits(prompt)
    with pytest.raises(InputError, match="forbids"):
        model.generate_batch([prompt] * 3, logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf))
    assert held(model) == 0
    streams = [model.generate(prompt, stream=True, logit_bias={letter: 100}) for _ in range(2)]
    assert [next(stream).text for stream in streams] == ["a", "a"]
    assert held(model) == 5  # They share three pages.
    streams[0].close()
    assert held(model) == 4
    streams.clear()
    assert held(model) == 0
