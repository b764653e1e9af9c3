"""Whole models on the emulation, against the CPU."""

import pytest

from ferrule import runtime
from ferrule_cuda.memory import Allocation
from tests.kernelkit.gpu_checks import (
    greedy,
    logits,
    mean_kl,
)
from tests.kernelkit.suites import GpuChecks
from tests.models.tiny import random_ids, write_llama
from tests.text.vocabularies import SMOLLM


@pytest.mark.usefixtures("gpu")
class TestOnTheEmulation(GpuChecks):
    backend = "cuda"
    allocation = Allocation


@pytest.mark.parametrize("descending", [False, True], ids=["ascending", "descending"])
def test_a_tiny_model_generates_the_cpus_tokens(gpu, tmp_path, descending):
    gpu.configure(descending=descending)
    path, prompts = write_llama(tmp_path / "model.gguf"), [random_ids(40)]
    assert greedy(path, "cuda", prompts, 12) == greedy(path, "cpu", prompts, 12)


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
