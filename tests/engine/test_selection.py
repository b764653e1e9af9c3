"""Selection on the device. The fake ones run the CPU's kernels, so the tokens must be the CPU's."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import FerruleError, ModelError, ir, runtime
from ferrule.engine.options import GenerationOptions
from ferrule.engine.sampler import Sampler
from ferrule.engine.selection import CANDIDATES, select, selection_inputs
from tests.models.tiny import random_ids, write_llama
from tests.plugin.fakes import FakeBackend, MeteredBackend, install, metered_host, without

VOCABULARY, WIDTH = 1000, 64
FEW, ALL = [4 * CANDIDATES] * 2, [4 * VOCABULARY]
LOAD = {"threads": 1, "deterministic": True, "prefill_chunk": 48}


def write(path, broken=None):
    """The head's rows repeat, so every logit is tied with about four others."""
    random = np.random.default_rng(0)
    head = random.normal(0, 0.2, (200, WIDTH)).astype("f4")[random.integers(0, 200, VOCABULARY)]
    if broken is not None:
        head[777, 0] = broken
    table = random.normal(0, 1, head.shape).astype("f4")
    tensors = {"output.weight": head, "token_embd.weight": table}
    return write_llama(path, layers=1, text=False, tensors=tensors)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("selection") / "m.gguf")


@pytest.fixture(scope="module")
def models(path):
    device = MeteredBackend()
    with runtime.load(path, "cpu", **LOAD) as plain:
        with pytest.MonkeyPatch.context() as patch:
            install(patch, device)
            model = runtime.load(path, "fake", strict=True, **LOAD)
        with model:
            yield plain, model, device


def option_sets(ids):
    """Mostly those that allow a selection, up to its edge and just past it."""
    one_of = st.sampled_from
    biases = one_of([-math.inf, -3.0, -1.0, 0.0]) | one_of([-math.inf, -1.0, -1.0, 9.0])
    return st.fixed_dictionaries(
        {
            "seed": st.integers(0, 2**64 - 1),
            "temperature": one_of([0, 0.8, 1000]),
            "top_k": one_of([1, 5, 40, 64, 65, 127, 128, 129, 0]),
            "top_p": one_of([1, 0.95, 0.5]),
            "min_p": one_of([0, 0.05]),
        },
        optional={
            "repeat_penalty": one_of([1.1, 2, 1000, 0.5]),
            "presence_penalty": one_of([1, 50, -9]),
            "frequency_penalty": one_of([0.5, 1, -9]),
            "repeat_last_n": one_of([0, 3, 63, 127, 128]),
            "logit_bias": st.dictionaries(ids, biases, max_size=3),
        },
    )


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except FerruleError as error:
        return repr(error)


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(option_sets(st.integers(0, 299)), st.integers(0, 2**32), st.sampled_from([0, 1, 8]))
def test_candidates_give_the_token_that_all_logits_give(options, seed, spread):
    """The bias and the penalties fall on the very best tokens, which is the worst case."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, spread, 300).round(seed % 3).astype(np.float32)
    logits[random.permutation(300)[: random.choice([0, 0, 0, 250, 299, 300])]] = -math.inf
    order = np.argsort(-logits, kind="stable")
    bias = {int(order[n]): by for n, by in enumerate(options.get("logit_bias", {}).values())}
    sampler = Sampler(GenerationOptions(**options | {"logit_bias": bias}))
    if sampler.takes_candidates:
        ids, best = order[:CANDIDATES], order[len(bias) :].tolist()[::-1]
        for history in (best[start:] for start in range(8)):
            ours = outcome(sampler.pick_among, ids, logits[ids], history)
            assert ours == outcome(sampler.pick, logits.copy(), history)


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(option_sets(st.integers(0, VOCABULARY - 1)), st.sampled_from([[1], [60], [2, 50, 7]]))
def test_a_device_generates_the_hosts_tokens(models, options, lengths):
    prompts = [random_ids(length, length) for length in lengths]
    plain, ours = (
        [result.tokens for result in model.generate_batch(prompts, max_tokens=6, **options)]
        for model in models[:2]
    )
    assert ours == plain


@pytest.mark.parametrize("lowering", [{"presence_penalty": 1}, {"logit_bias": {9: -1}}])
@pytest.mark.parametrize("choice", [{"temperature": 0}, {"top_k": 1}])
def test_a_tie_made_by_lowering_goes_to_the_earliest(lowering, choice):
    sampler = Sampler(GenerationOptions(**lowering, **choice))
    assert sampler.pick_among(np.array([9, 4, 7]), np.array([3, 2, 2], np.float32), [9]) == 4


def test_a_batch_larger_than_any_step(models):
    plain, model, device = models
    prompts, options = [[token] for token in range(40)], {"max_tokens": 2, "seed": 1}
    model._engine.seats.give_back()  # Or the cache would grow, through the host.
    device.calls.clear()
    ours = [result.tokens for result in model.generate_batch(prompts, **options)]
    assert ours == [result.tokens for result in plain.generate_batch(prompts, **options)]
    assert device.called("read") == [32 * n for n in FEW] * 2 + [8 * n for n in FEW] * 2


@pytest.mark.parametrize(
    ("options", "reads"),
    [
        ({}, FEW),
        ({"temperature": 0, "top_k": 0}, FEW),
        ({"top_k": 128}, FEW),
        ({"top_k": 129}, ALL),
        ({"top_k": 0}, ALL),
        ({"top_k": 64, "repeat_penalty": 1.1}, FEW),
        ({"top_k": 65, "repeat_penalty": 1.1}, ALL),
        ({"repeat_penalty": 0.9}, ALL),
        ({"repeat_penalty": 0.9, "repeat_last_n": 0}, FEW),
        ({"presence_penalty": -1}, ALL),
        ({"frequency_penalty": -1}, ALL),
        ({"logit_bias": dict.fromkeys(range(88), -math.inf)}, FEW),
        ({"logit_bias": dict.fromkeys(range(89), -math.inf)}, ALL),
        ({"logit_bias": {5: 0.1}}, ALL),
    ],
)
def test_the_bytes_that_a_step_reads(models, options, reads):
    _, model, device = models
    device.calls.clear()
    model.generate([1, 2], max_tokens=3, **options)
    assert device.called("read") == reads * 3


def test_one_request_that_needs_all_logits_gets_them_for_its_steps(models):
    def tokens(model):
        sets = {"max_tokens": 3, "seed": 0}, {"max_tokens": 1, "seed": 0, "top_k": 0}
        requests = [model._intake.request([1], model._intake.options(options)) for options in sets]
        return [result.tokens for result in model._engine.complete(requests)]

    plain, model, device = models
    device.calls.clear()
    assert tokens(model) == tokens(plain)
    assert device.called("read") == [2 * 4 * VOCABULARY, *FEW, *FEW]


@pytest.mark.parametrize(("rows", "limit"), [(0, 1), (1, 1), (2, 16), (16, 16)])
def test_the_graph_against_a_sort(rows, limit):
    x = np.random.default_rng(0).normal(0, 9, (rows, 300)).round().astype(np.float32)
    x[:, 100:], x[-1:, 7] = -np.inf, np.nan
    graph = ir.Graph(select(ir.input("x", [ir.Dim("outputs", limit), 300])))
    with runtime.compile(graph, "cpu", threads=1) as compiled:
        found = compiled(x=x, **selection_inputs(rows, limit))
    x[-1:, 7] = np.inf
    ids = np.argsort(-x, kind="stable")[:, :CANDIDATES]
    np.testing.assert_array_equal(found["ids"], ids)
    np.testing.assert_array_equal(found["logits"], np.take_along_axis(x, ids, 1))


@pytest.mark.parametrize("prompts", [[[1]], [[1], [2]]])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"logit_bias": {777: -math.inf}}])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_nan_is_still_an_error(monkeypatch, tmp_path, prompts, options):
    install(monkeypatch, FakeBackend())
    model = runtime.load(write(tmp_path / "m.gguf", np.nan), "fake", **LOAD)
    with model, pytest.raises(ModelError, match="position 1 are not finite"):
        model.generate_batch(prompts, max_tokens=1, **options)


def test_a_load_builds_only_the_plans_that_the_defaults_run(monkeypatch, path):
    install(monkeypatch, device := FakeBackend())
    with runtime.load(path, "fake", **LOAD) as model:
        model.generate(random_ids(70), max_tokens=3)
        decode, prefill = (program.graph for (program,) in device.called("compile"))
        assert decode.outputs.keys() == prefill.outputs.keys() == {"ids", "logits"}
        assert model.placement.ops == {"fake:0": len(decode.nodes)}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("op", ["top_k", "less"])
def test_a_device_that_declines_returns_all_logits(monkeypatch, path, op, strict):
    install(monkeypatch, device := without(op, kind=MeteredBackend), metered_host())
    with runtime.load(path, "fake", strict=strict, **LOAD) as model:
        model.generate([1], max_tokens=1)
        assert device.called("read") == ALL and not model.placement.fallbacks


def test_a_head_that_falls_back_selects_nothing(monkeypatch, path):
    def declines(node):
        return "too wide" if "matmul" in node.op.name and node.types[0].shape[-1] > 999 else None

    install(monkeypatch, FakeBackend(declines), host := metered_host())
    with runtime.load(path, "fake", **LOAD) as model:
        model.generate([1], max_tokens=1)
    assert host.called("read") == ALL


def test_the_host_selects_nothing(monkeypatch, path):
    install(monkeypatch, FakeBackend(), host := metered_host())
    with runtime.load(path, "fake", gpu_layers=0, **LOAD) as model:
        model.generate([1], max_tokens=1)
    assert host.called("read") == ALL
