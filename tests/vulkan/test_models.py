"""Whole models on Vulkan, and with half their layers on the CPU, against the CPU alone."""

import numpy as np
import pytest

from ferrule import runtime
from tests.models.tiny import random_ids, write_llama
from tests.text.vocabularies import SMOLLM

pytestmark = pytest.mark.usefixtures("lavapipe")


def mean_kl(expected, actual):
    def log_softmax(logits):
        logits = logits.astype(float) - logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(actual)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def logits(source, backend, ids, **options):
    """A chunk of 40 tokens, and then one token by itself, as in decoding."""
    with runtime.load(source, backend, strict=True, prefill_chunk=40, **options) as model:
        assert not model.placement.fallbacks and not model.placement.decomposed
        return model.logits(ids[:41]), set(model.placement.ops)


def assert_agreement(source, ids, layers, limit, **options):
    expected, _ = logits(source, "cpu", ids, **options)
    for gpu_layers, devices in ((None, {"vulkan:0"}), (layers // 2, {"cpu:0", "vulkan:0"})):
        actual, used = logits(source, "vulkan", ids, gpu_layers=gpu_layers, **options)
        assert used == devices
        assert mean_kl(expected, actual) < limit
        assert mean_kl(expected[-1:], actual[-1:]) < limit


@pytest.mark.parametrize(
    ("kinds", "limit"), [(["f16"], 1e-4), (["q4_k", "q5_k", "q6_k"], 2e-2)], ids=["f16", "k-quants"]
)
def test_a_model_of_width_512(tmp_path, kinds, limit):
    path = write_llama(tmp_path / "model.gguf", kinds, width=512, head_dim=64)
    assert_agreement(path, random_ids(41), 2, limit)


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "limit"), [(None, 1e-4), ("q8_0", 2e-2)])
def test_a_real_model(quantize, limit):
    with runtime.load(SMOLLM, "cpu", quantize=quantize) as model:
        prompt = model.tokenize("The sky is blue because")
        ids = prompt + model.generate(prompt, max_tokens=41, seed=0, ignore_eos=True).tokens
    assert_agreement(SMOLLM, ids, 30, limit, quantize=quantize)


def test_a_deterministic_row_has_the_same_bits_in_any_chunk(tmp_path):
    path, ids = write_llama(tmp_path / "model.gguf", ["q8_0"]), random_ids(70)
    results = []
    for chunk in (1, 7, 64):
        with runtime.load(path, "vulkan", deterministic=True, prefill_chunk=chunk) as model:
            results.append(model.logits(ids).tobytes())
    assert len(set(results)) == 1


def test_a_batch_that_outgrows_the_cache_answers_as_on_the_cpu(tmp_path):
    path = write_llama(tmp_path / "model.gguf")
    prompts = [random_ids(length, seed=length) for length in (700, 3, 400)]
    answers = []
    for backend in ("cpu", "vulkan"):
        with runtime.load(path, backend, strict=True, kv_type="f32") as model:
            results = model.generate_batch(prompts, max_tokens=6, temperature=0, ignore_eos=True)
            answers.append([result.tokens for result in results])
    assert answers[0] == answers[1]
