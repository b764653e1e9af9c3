"""Whole models on the emulation, against the CPU."""

import pytest

from ferrule import runtime
from tests.models.tiny import random_ids, write_llama
from tests.text.vocabularies import SMOLLM
from tests.vulkan.test_models import logits, mean_kl


def greedy(source, backend, prompts, count, **options):
    with runtime.load(source, backend, strict=True, **options) as model:
        assert not model.placement.fallbacks and not model.placement.decomposed
        assert set(model.placement.ops) == {f"{backend}:0"}
        results = model.generate_batch(prompts, max_tokens=count, temperature=0, ignore_eos=True)
    assert all(len(result.tokens) == count for result in results)
    return [result.tokens for result in results]


@pytest.mark.parametrize("descending", [False, True], ids=["ascending", "descending"])
def test_a_tiny_model_generates_the_cpus_tokens(gpu, tmp_path, descending):
    gpu.configure(descending=descending)
    path, prompts = write_llama(tmp_path / "model.gguf"), [random_ids(40)]
    assert greedy(path, "cuda", prompts, 12) == greedy(path, "cpu", prompts, 12)


def test_a_batch_that_outgrows_the_cache_answers_as_on_the_cpu(gpu, tmp_path):
    path = write_llama(tmp_path / "model.gguf")
    prompts = [random_ids(length, seed=length) for length in (700, 3, 400)]
    cpu, cuda = (greedy(path, backend, prompts, 6, kv_type="f32") for backend in ("cpu", "cuda"))
    assert cuda == cpu


@pytest.mark.parametrize(
    ("kinds", "limit"), [(["f16"], 1e-4), (["q4_k", "q5_k", "q6_k"], 2e-2)], ids=["f16", "k-quants"]
)
def test_a_model_of_width_512_whole_and_with_a_layer_on_the_cpu(gpu, tmp_path, kinds, limit):
    path, ids = write_llama(tmp_path / "model.gguf", kinds, width=512, head_dim=64), random_ids(41)
    expected, _ = logits(path, "cpu", ids)
    for gpu_layers, devices in ((None, {"cuda:0"}), (1, {"cpu:0", "cuda:0"})):
        actual, used = logits(path, "cuda", ids, gpu_layers=gpu_layers)
        assert used == devices
        assert mean_kl(expected, actual) < limit
        assert mean_kl(expected[-1:], actual[-1:]) < limit


def test_a_deterministic_row_has_the_same_bits_in_any_chunk(gpu, tmp_path):
    path, ids = write_llama(tmp_path / "model.gguf", ["q8_0"]), random_ids(70)
    results = set()
    for chunk in (1, 7, 64):
        with runtime.load(path, "cuda", deterministic=True, prefill_chunk=chunk) as model:
            results.add(model.logits(ids).tobytes())
    assert len(results) == 1


@pytest.mark.slow
def test_a_real_model_gives_the_cpus_first_tokens(gpu):
    """Rounding moves its logits by about 0.2, so the prompt is one whose answer has no near tie."""
    prompts = ["1, 2, 3, 4,"]
    cpu, cuda = (greedy(SMOLLM, name, prompts, 8, quantize="q8_0") for name in ("cpu", "cuda"))
    assert cuda == cpu


@pytest.mark.slow
def test_a_real_model_gives_the_cpus_distribution_where_it_is_unsure(gpu):
    with runtime.load(SMOLLM, "cpu") as model:
        ids = model.tokenize("The capital of France is Paris. Paris is the largest city in")
    expected, actual = (logits(SMOLLM, name, ids, quantize="q8_0")[0] for name in ("cpu", "cuda"))
    assert mean_kl(expected, actual) < 2e-2
