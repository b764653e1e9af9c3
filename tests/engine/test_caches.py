"""What sequences leave behind: windows of pages, recurrent states, and quantized keys."""

import numpy as np
import pytest

from benchmarks import synthetic
from ferrule import InputError, runtime
from ferrule.engine import paged
from ferrule.engine.footprint import footprint
from ferrule.engine.options import LoadOptions
from ferrule.engine.step import PagedStep
from ferrule.weights import open_checkpoint
from tests.engine.steps import held, pools
from tests.engine.test_fit import estimate, machine
from tests.models.tiny import random_ids, write_llama

SAME = {"threads": 1, "deterministic": True}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    for name in ("qwen35", "gemma4"):
        synthetic.write(folder / name, synthetic.SIZES[f"{name}-tiny"], "Q4_K_M")
    return folder


def pool_lengths(model):
    return {dim: len(pages) for dim, pages in pools(model).items()}


def test_a_window_bounds_its_cache_and_changes_no_bit(files, monkeypatch):
    ids = random_ids(300)
    with runtime.load(files / "gemma4", "cpu", prefill_chunk=20, **SAME) as model:
        bounded = model.logits(ids)
        assert pool_lengths(model)["pages.32"] == 3  # A window and a step, across pages' edges.
    monkeypatch.setattr(paged, "_forget", lambda *_: None)
    with runtime.load(files / "gemma4", "cpu", prefill_chunk=20, **SAME) as model:
        np.testing.assert_array_equal(model.logits(ids), bounded)
        assert pool_lengths(model)["pages.32"] >= 10


@pytest.mark.parametrize(
    ("name", "growing", "fixed"),
    [
        # K and V in f16. The last five layers share the caches of the first five.
        ("gemma4", 2 * 2 * 512, 4 * 2 * 2 * 256 * 18 * 32),
        ("qwen35", 2 * 2 * 256, 3 * 4 * (2 * 128 * 128 + 3 * 3 * 256)),
    ],
)
def test_only_layers_that_see_everything_grow_with_the_context(files, name, growing, fixed):
    for context in (4096, 1 << 20):
        found = footprint(open_checkpoint(files / name), LoadOptions(context=context))
        assert (found.kv_per_token, found.kv_at_context) == (growing, growing * context + fixed)


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_sequences_in_a_batch_keep_to_themselves(files, name):
    """There are more than run at once, so later ones get the states and pages of earlier ones."""
    prompts = [random_ids(length, length) for length in (90, 1, 33, *[2, 3, 4] * 11)]
    options = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
    with runtime.load(files / name, "cpu", prefill_chunk=24, **SAME) as model:
        together = model.generate_batch(prompts, **options)
        assert not held(model)
    with runtime.load(files / name, "cpu", **SAME) as model:
        alone = {tuple(ids): model.generate(ids, **options).tokens for ids in prompts[:6]}
    assert [result.tokens for result in together] == [alone[tuple(ids)] for ids in prompts]


@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
def test_the_hadamard_turn_spares_a_quantized_cache_its_outliers(tmp_path, monkeypatch, kv_type):
    rng = np.random.default_rng(0)
    large = np.where(np.arange(64) % 32 == 5, 30, 1)[:, None]
    values = np.float32(rng.normal(0, 0.1, (64, 64)) * large)
    output = np.float32(rng.normal(0, 0.3, (64, 64)) / large.T)
    keys = np.float32(rng.normal(0, 0.01, (64, 64)))
    tensors = {"attn_v": values, "attn_output": output, "attn_k": keys}
    path = write_llama(
        tmp_path / "m.gguf",
        layers=1,
        head_dim=64,
        tensors={f"blk.0.{name}.weight": value for name, value in tensors.items()},
    )

    def logits(kv_type):
        with runtime.load(path, "cpu", kv_type=kv_type, **SAME) as model:
            return model.logits(random_ids(40))

    exact, turned = logits("f32"), logits(kv_type)
    monkeypatch.setattr(PagedStep, "_turned", lambda self, heads: heads)
    assert 0 < np.std(turned - exact) < 0.7 * np.std(logits(kv_type) - exact)


def test_a_cache_type_that_there_is_not_is_refused_by_name(tiny):
    with pytest.raises(InputError, match="one of f32, f16, q8_0, q4_0, not 'q5_1'"):
        runtime.load(tiny, "cpu", kv_type="q5_1")


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_a_batch_makes_do_with_the_memory_that_was_fitted(files, monkeypatch, name):
    prompts, long = [random_ids(3, seed) for seed in range(32)], random_ids(1100)
    options = {"context": 1104, "prefill_chunk": 64, **SAME}

    def answers(model):
        batch = model.generate_batch(prompts, max_tokens=2, temperature=0)
        alone = model.generate(long, max_tokens=2, temperature=0)
        return [result.tokens for result in (*batch, alone)], model.embed(prompts).tolist()

    gpu, _ = machine(monkeypatch, 100)
    need = estimate(files / name, **options)["fake:0"]
    with runtime.load(files / name, "fake", **options) as model:
        expected, unbounded = answers(model), gpu.held_bytes()
    gpu.capacity = need.total + need.moving
    assert gpu.capacity < unbounded
    with runtime.load(files / name, "fake", fit=False, **options) as model:
        assert answers(model) == expected
