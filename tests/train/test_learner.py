"""Gradients against peft, and the ways of cutting up a batch against each other."""

import numpy as np
import pytest

from ferrule import InputError, ModelError, runtime
from ferrule.ir.ops.losses import cross_entropy
from ferrule.ir.tensor import OPS
from ferrule.train.packing import HEAD_ROWS, MAX_SEQUENCES
from tests.models.configs import ORACLES
from tests.models.files import write_gguf
from tests.models.oracles import FUSED, saved_case
from tests.models.tiny import VOCABULARY, write_llama
from tests.train.learners import (
    BATCH,
    assert_gradients,
    example,
    flat,
    learner,
    randomise,
    uneven,
)

_QUICK = "llama", "gemma4_text", "gpt_oss", "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    write_llama(path := tmp_path_factory.mktemp("tiny") / "tiny.gguf")
    return path


def gradients(source, batch, **options):
    with learner(source, **options) as trained:
        randomise(trained)
        trained.step(batch, 0)
        return trained.adapter("gradients")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, marks=[] if x in _QUICK else pytest.mark.slow)
        for x in ORACLES
        if x != "bert"
    ],
)
def test_gradients_are_those_of_peft(case):
    assert not assert_gradients(case, "cpu").decomposed
    assert_gradients(case, "cpu", recompute=False, micro_batch=34, threads=2)


@pytest.mark.parametrize("case", ["llama", "gpt_oss", "qwen3_5_moe_text"])
def test_gradients_on_a_group(case):
    assert_gradients(case, "meta", devices=["cpu", "cpu"])


@pytest.mark.parametrize("case", ["gemma4_text", "gpt_oss", "qwen3_5_moe_text"])
def test_gradients_from_primitives_alone(case):
    unfused = [name for name, op in OPS.items() if op.decompose]
    assert assert_gradients(case, "cpu", unfused=unfused).decomposed


def test_a_fused_matrix_has_one_pair_whose_gradient_is_the_slope_of_the_loss():
    with learner(saved_case(FUSED)[0], targets=("attn_qkv_gate", "ssm_beta_alpha")) as trained:
        randomise(trained)
        pairs, scored = trained.adapter(), trained.step(BATCH, 0).scored
        slopes = trained.adapter("gradients")
        step = 0.02 / np.linalg.norm(flat(slopes))

        def loss(by):
            trained.assign(
                {n: [x + by * d for x, d in zip(pairs[n], slopes[n], strict=True)] for n in pairs}
            )
            return trained.loss(BATCH) * scored

        expected = 2 * step * np.square(flat(slopes)).sum()
        assert len(pairs) == 4 and loss(step) - loss(-step) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("kinds", "least"), [(("f16",), 0.999), (("q8_0",), 0.98), (("q4_k", "q6_k", "iq4_xs"), 0.98)]
)
def test_stored_weights_give_the_gradients_of_decoded_ones(tmp_path, kinds, least):
    write_llama(path := tmp_path / "tiny.gguf", kinds, width=256)
    ours, exact = (gradients(x, uneven(30, 20)) for x in (path, write_gguf(path)))
    for name in exact:
        for a, b in zip(ours[name], exact[name], strict=True):
            assert (a * b).sum() > least * np.linalg.norm(a) * np.linalg.norm(b) > 0


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_one_batch_micro_batches_and_offload_take_the_same_steps(tiny, optimizer):
    """Two steps, so that a gradient that is left over would show."""
    results = []
    for options in (
        {"micro_batch": 400},
        {"micro_batch": 150},
        {"micro_batch": 150, "offload": True},
    ):
        with learner(tiny, optimizer=optimizer, eps=1e-4, **options) as trained:
            start, counts = flat(trained.adapter()), []
            for batch in uneven(151, 14, 140, 60), uneven(*[3] * (MAX_SEQUENCES + 1), 100):
                trained.step(batch, 1e-2, counts.append)
            results.append(flat(trained.adapter()) - start)
            assert len(counts) == (3 if options["micro_batch"] == 400 else 6)
    for other in results[1:]:
        assert np.linalg.norm(other - results[0]) < 1e-4 * np.linalg.norm(results[0])


def test_a_fresh_adapter_has_the_loss_of_the_model(tiny):
    (only,) = batch = uneven(60)
    with runtime.load(tiny, "cpu", kv_type="f32") as model:
        logits = model.logits(only.tokens[:-1])
    losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(59), only.tokens[1:]]
    with learner(tiny) as trained:
        assert trained.loss(batch) == pytest.approx(losses[only.scored[1:]].mean(), rel=1e-5)


def test_ten_examples_are_learned_by_heart_and_the_model_is_unchanged(tmp_path):
    write_llama(path := tmp_path / "tiny.gguf", ("q8_0",))
    before, batch = path.read_bytes(), uneven(*range(5, 15))
    with learner(path, rank=8, alpha=16) as trained:
        losses = [trained.step(batch, 1e-2).loss for _ in range(80)]
    assert losses[0] > 5 and losses[-1] < 0.1 and path.read_bytes() == before


def test_threads_do_not_change_a_bit(tiny):
    one, three = (flat(gradients(tiny, uneven(70, 9), threads=n)) for n in (1, 3))
    assert one.tobytes() == three.tobytes()


def test_a_step_is_clipped_to_its_norm(tiny):
    with learner(tiny, optimizer="sgd", clip=0.01) as trained:
        start, outcome = flat(trained.adapter()), trained.step(uneven(20), 2)
        norm = np.linalg.norm(flat(trained.adapter("gradients"))) / outcome.scored
        assert outcome.norm == pytest.approx(norm, rel=1e-5) and norm > 0.01
        assert np.linalg.norm(flat(trained.adapter()) - start) == pytest.approx(0.02, rel=1e-4)


def test_a_step_that_is_abandoned_or_not_finite_leaves_no_trace(tiny):
    def stop(tokens):
        raise KeyboardInterrupt

    with learner(tiny) as broken, learner(tiny) as whole:
        good = broken.adapter()
        broken.assign({name: (a * 1e30, b + 1e30) for name, (a, b) in good.items()})
        assert not np.isfinite(broken.step(uneven(20), 1e-2).norm) and broken.steps == 0
        broken.assign(good)
        with pytest.raises(KeyboardInterrupt):
            broken.step(uneven(70, 70), 1e-2, stop)
        assert broken.step(uneven(9), 1e-2) == whole.step(uneven(9), 1e-2)
        assert flat(broken.adapter()).tobytes() == flat(whole.adapter()).tobytes()


def outline(trained):
    (found,) = trained._scheduler.outline(trained._traced().gradient_graph(trained.recomputes))
    return found


def test_recomputing_keeps_one_value_of_each_layer(tmp_path):
    def arena(layers, recompute):
        write_llama(path := tmp_path / f"{layers}.gguf", layers=layers)
        with learner(path, micro_batch=512, recompute=recompute) as trained:
            return outline(trained).stages[0].memory.arena_bytes / (512 * 64 * 4)

    assert (arena(10, True) - arena(2, True)) / 8 < 1.2
    assert (arena(10, False) - arena(2, False)) / 8 > 8


def test_it_recomputes_when_memory_is_short_and_the_bits_are_the_same(tiny, monkeypatch):
    results = []
    for free in 1 << 30, 1 << 20:
        monkeypatch.setattr("ferrule_cpu.system.free_bytes", lambda free=free: free)
        with learner(tiny) as trained:
            for _ in range(2):
                trained.step(uneven(30, 9), 1e-2)
            results.append((trained.recomputes, flat(trained.adapter()).tobytes()))
    assert results == [(False, results[0][1]), (True, results[0][1])]


def test_few_logits_exist_at_a_time(tiny):
    with learner(tiny, micro_batch=8 * HEAD_ROWS) as trained:
        (stage,) = outline(trained).stages
    wide = [x for x in stage.memory.lifetimes if x.tensor.type.bounds[1:] == (VOCABULARY,)]
    assert sum(node.op is cross_entropy for node in stage.graph.nodes) == 8
    assert {x.tensor.type.bounds[0] for x in wide} == {HEAD_ROWS}
    assert max(sum(y.first <= x.first <= y.last for y in wide) for x in wide) == 2


def test_targets_and_frozen_layers_choose_the_matrices(tiny):
    with learner(tiny, targets=("attn_k", "down"), freeze_layers=1) as trained:
        assert list(trained.adapter()) == ["blk.1.attn_k.weight", "blk.1.ffn_down.weight"]
        assert trained.parameters == flat(trained.adapter()).size


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"targets": ("q_proj",)}, "attn_k, attn_output"), ({"freeze_layers": 2}, "nothing is left")],
)
def test_a_choice_of_nothing_is_refused(tiny, options, cause):
    with pytest.raises(InputError, match=cause):
        learner(tiny, **options)


def test_an_encoder_is_refused():
    with pytest.raises(ModelError, match="predicts none"):
        learner(saved_case("bert")[0])


def test_examples_and_states_that_do_not_fit_are_refused(tiny):
    with learner(tiny) as trained, learner(tiny, optimizer="adamw_f16") as other:
        with pytest.raises(InputError, match="micro_batch is 80"):
            trained.step(uneven(82), 0)
        with pytest.raises(InputError, match="no token to learn"):
            trained.step([example([1, 2, 3], 3)], 0)
        with pytest.raises(InputError, match=r"blk\.0\.centres"):
            trained.restore(other.state(), 0)
