"""Adapters in the engine, against models whose matrices have them added in by NumPy."""

import shutil

import gguf
import numpy as np
import pytest

from ferrule import runtime
from ferrule.engine.devices import choose_devices
from ferrule.engine.fit import fit
from ferrule.engine.graphs import step_graph
from ferrule.engine.options import LoadOptions
from ferrule.errors import InputError
from ferrule.ir import Weight
from ferrule.scheduler import registry
from ferrule.weights import open_checkpoint
from tests.models.adapters import random_pairs, write_lora
from tests.models.tiny import random_ids, write_llama

IDS = random_ids(100)
EXACT = {"kv_type": "f32", "threads": 1, "deterministic": True, "context": 256}
GREEDY = {"max_tokens": 8, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("adapted") / "base.gguf", text=False)


@pytest.fixture(scope="module")
def pairs(base):
    first = random_pairs(base, ["attn_q", "attn_v", "ffn_down", "token_embd"])
    second = random_pairs(base, ["attn_v", "ffn_up", "output.weight", "token_embd"], 6, seed=1)
    return first, {name: tuple(x.astype(np.float16) for x in second[name]) for name in second}


@pytest.fixture(scope="module")
def loras(base, pairs):
    """Their own scales are 8 / 4, and 1 for want of an alpha."""
    first, second = base.with_name("first.gguf"), base.with_name("second.gguf")
    return write_lora(first, pairs[0]), write_lora(second, pairs[1], alpha=None)


@pytest.fixture
def model(base, loras):
    with runtime.load(base, "cpu", lora=[loras[0], (loras[1], 0.5)], **EXACT) as model:
        yield model


def added(base, path, *scaled):
    tensors = {x.name: np.array(x.data) for x in gguf.GGUFReader(base).tensors}
    for pairs, scale in scaled:
        for name, pair in pairs.items():
            a, b = (x.astype(np.float32) for x in pair)
            tensors[name] += scale * (a @ b.T if name == "token_embd.weight" else b @ a)
    return write_llama(path, text=False, tensors=tensors)


def logits_of(path, **options):
    with runtime.load(path, "cpu", **EXACT, **options) as model:
        return model.logits(IDS)


@pytest.mark.parametrize(
    ("lora", "scales"), [(None, (1, 0.5)), ({1: -2}, (0, -2)), ([0.25], (0.25, 0)), ({}, (0, 0))]
)
def test_adapters_add_up_at_their_scales(base, pairs, model, lora, scales, tmp_path):
    path = added(base, tmp_path / "sum.gguf", (pairs[0], 2 * scales[0]), (pairs[1], scales[1]))
    with runtime.load(path, "cpu", **EXACT) as oracle:
        np.testing.assert_allclose(model.logits(IDS, lora=lora), oracle.logits(IDS), atol=1e-3)
        np.testing.assert_allclose(model.embed([IDS], lora=lora), oracle.embed([IDS]), atol=1e-4)
        assert (
            model.generate(IDS, lora=lora, **GREEDY).tokens == oracle.generate(IDS, **GREEDY).tokens
        )


def test_a_scale_tensor_does_not_act_on_the_adapter(base, pairs, loras, tmp_path):
    stored = {x.name: np.array(x.data) for x in gguf.GGUFReader(base).tensors}
    changes = {"blk.0.attn_q.weight": stored["blk.0.attn_q.weight"] * 4}
    changes["blk.0.attn_q.scale"] = np.float32([0.25])
    scaled = write_llama(tmp_path / "scaled.gguf", text=False, tensors=changes)
    expected = logits_of(added(base, tmp_path / "sum.gguf", (pairs[0], 2)))
    np.testing.assert_allclose(logits_of(scaled, lora=loras[0]), expected, atol=1e-3)


def test_requests_with_different_adapters_share_steps(model, monkeypatch):
    choices = [None, {}, {0: 1}, {1: 3}]
    intake, engine = model._intake, model._engine
    requests = [intake.request(IDS[:20], intake.options(GREEDY | {"lora": x})) for x in choices]
    alone = [model.generate(IDS[:20], lora=lora, **GREEDY).logprobs for lora in choices]
    steps, run = [], engine.scheduler.run
    monkeypatch.setattr(engine.scheduler, "run", lambda *x: steps.append(1) or run(*x))
    assert [result.logprobs for result in engine.complete(requests)] == alone
    assert len(steps) == GREEDY["max_tokens"]
    assert len({logprobs[0].logprob for logprobs in alone}) == len(choices)


def assert_keyed(model, ids, choices):
    firsts = [model.generate(ids, lora=lora, **GREEDY) for lora in choices]
    assert not any(result.stats.cached_tokens for result in firsts)
    for lora, first in zip(choices, firsts, strict=True):
        again = model.generate(ids, lora=lora, **GREEDY)
        assert again.stats.cached_tokens == 96
        assert again.logprobs == first.logprobs


def test_a_prefix_is_reused_only_under_the_same_scales(base, loras):
    with runtime.load(base, "cpu", lora=loras, sequences=4, **EXACT) as model:
        assert_keyed(model, IDS, [None, {}, {0: 1}, {0: 1.5}])
        assert model.generate(IDS, lora=[1, 0], **GREEDY).stats.cached_tokens == 96


@pytest.mark.slow
def test_a_recurrent_checkpoint_is_too():
    from tests.models.adapters import peft_case

    base, folder, _ = peft_case("qwen3_5_text")
    with runtime.load(base, "cpu", lora=folder, sequences=4, **EXACT) as model:
        assert_keyed(model, [token % 50 for token in IDS], [None, {}, [0.5]])


def test_a_saved_state_goes_by_the_adapters_content_and_scales(base, loras, model, tmp_path):
    model.save_state(state := tmp_path / "state", IDS, lora={1: 2})
    expected = model.generate(IDS, lora={1: 2}, **GREEDY).logprobs
    renamed = shutil.copy(loras[1], tmp_path / "renamed.gguf")
    with runtime.load(base, "cpu", lora={renamed: 2}, **EXACT) as other:
        assert other.restore_state(state) == IDS
        result = other.generate(IDS, **GREEDY)
        assert (result.stats.cached_tokens, result.logprobs) == (96, expected)
        assert not other.generate(IDS, lora={}, **GREEDY).stats.cached_tokens
    impostor = shutil.copy(loras[0], tmp_path / "second.gguf")
    for lora in None, loras[1], (impostor, 2):
        with (
            runtime.load(base, "cpu", lora=lora, **EXACT) as other,
            pytest.raises(InputError, match=r"saved with second.gguf \(\w+\) at scale 2"),
        ):
            other.restore_state(state)
    model.save_state(state, IDS, lora={})
    with pytest.raises(InputError, match=r"saved with no adapter.*restored with first.gguf"):
        model.restore_state(state)


@pytest.mark.parametrize("kind", ["ngram", "draft"])
def test_drafts_change_nothing(base, loras, model, kind):
    drafting = {"speculate": kind, "draft": base if kind == "draft" else None, "back_off": False}
    with runtime.load(base, "cpu", lora=model.info.adapters, **drafting, **EXACT) as fast:
        for lora in None, {0: 0.1}:
            options = GREEDY | {"max_tokens": 40, "lora": lora}
            result = fast.generate(IDS[:9] * 5, **options)
            assert result.logprobs == model.generate(IDS[:9] * 5, **options).logprobs
    assert kind == "ngram" or result.stats.drafted


@pytest.mark.slow
@pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash"])
def test_a_head_drafts_for_an_adapted_model(head, tmp_path):
    from tests.drafters.targets import speculation, target

    path, ids = target("hy_v3").path, [token % 50 for token in IDS[:40]]
    pairs = random_pairs(path, ["attn_q.", "ffn_up", "token_embd", "output.weight"])
    lora, answers = write_lora(tmp_path / "lora.gguf", pairs, architecture="hy_v3"), []
    for drafting in {}, {"back_off": False, **speculation(head)}:
        with runtime.load(path, "cpu", lora=lora, **EXACT, **drafting) as model:
            answers.append(model.generate(ids, **GREEDY | {"max_tokens": 20}))
    assert answers[1].stats.drafted
    assert answers[1].logprobs == answers[0].logprobs


def test_the_fit_counts_adapters_and_a_plain_model_has_no_trace_of_them(base, loras, pairs):
    def fitted(**options):
        parsed = LoadOptions(**options)
        found = fit(
            choose_devices(registry.installed(), "cpu", parsed), open_checkpoint(base), parsed
        )
        try:
            graph = step_graph(found.network, found.survey.layout(), 1, 1)
            return sum(need.weights for need in found.needs()), graph
        finally:
            found.scheduler.close()

    (plain, bare), (adapted, graph) = fitted(), fitted(lora=loras[0])
    assert adapted - plain >= sum(x.nbytes for pair in pairs[0].values() for x in pair)
    assert "lora" not in str(bare)
    names = {x.origin.name for x in graph.constants if isinstance(x.origin, Weight)}
    assert "blk.1.attn_q.weight.lora_a" in names


@pytest.mark.parametrize("lora", [{2: 1}, {-1: 1}, [1, 1, 1], "first", 0.5, [np.nan], {"0": 1}])
def test_bad_scales_are_refused(model, lora):
    with pytest.raises(InputError, match="lora"):
        model.generate(IDS, lora=lora, stream=True)


@pytest.mark.parametrize("lora", ["", 3, [("a.gguf", np.inf)], [("a.gguf", "1")], {"a.gguf": None}])
def test_a_bad_list_of_adapters_is_refused(base, lora):
    with pytest.raises(InputError, match="lora must be a path"):
        runtime.load(base, "cpu", lora=lora)


@pytest.mark.slow
def test_the_scales_of_a_stack_do_not_act_on_the_adapter_either(tmp_path):
    from tests.models.adapters import peft_case
    from tests.models.files import write_gguf
    from tests.models.oracles import assert_logits

    def scaled(tensors):
        factors = np.float32([0.25, 4, 1, 2, 0.5, 8])
        for name in [name for name in tensors if name.endswith("_exps.weight")]:
            tensors[name] = tensors[name] / factors[:, None, None]
            tensors[name.removesuffix("weight") + "scale"] = factors
        return tensors

    base, folder, expected = peft_case("qwen3_5_moe_text")
    path = write_gguf(shutil.copytree(base, tmp_path / "base"), scaled)
    assert_logits(path, expected, "cpu", lora=folder)


@pytest.mark.slow
def test_an_encoder_is_adapted(tmp_path):
    import peft
    import torch
    from transformers import AutoModel

    from tests.models.files import write_gguf
    from tests.models.oracles import IDS, assert_logits, saved_oracle

    saved_oracle(base := tmp_path / "base", "bert")
    targets = ["query", "output.dense", "word_embeddings"]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    oracle = peft.get_peft_model(AutoModel.from_pretrained(base), config).eval()
    oracle.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    expected = oracle(torch.tensor([IDS]))[0][0].detach().numpy()
    assert_logits(write_gguf(base), expected, "cpu", lora=tmp_path / "lora")
