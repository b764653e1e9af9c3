"""Pictures through the engine: steps, caches, saved states, placement and refusals."""

import copy
import dataclasses
import io
import json
import zipfile
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from ferrule import ContextError, FerruleError, InputError, ModelError, runtime
from ferrule.engine.pictured import Encoding, Stretches, picture_inputs
from ferrule.engine.projectors import sees
from ferrule.engine.step import PagedStep
from ferrule.nn.vision import Rows
from ferrule.scheduler import Scheduler
from tests.engine.dots import Dots, runs_taken, seeing, write_dots
from tests.engine.families import FAMILIES, LETTERS, family, load, logits_seen, scripted, steps_of
from tests.engine.steps import held
from tests.engine.test_fit import estimate, machine, planned
from tests.models.vision_oracles import assert_seen, noise, seen, user

WIDE, TALL = noise(10, 15), noise(7, 3, 1)
OTHER = WIDE.copy()
OTHER[-1, -1] ^= 255
CHAT = [user("a" * 40, WIDE, "between", TALL, "What?")]
REPLY = {**LETTERS, "max_tokens": 6}


def test_coordinates_go_on_from_the_largest_however_steps_are_cut():
    picture = Encoding("", "", 0, 0, rows=np.arange(10, dtype="f4")[:, None])
    stretches = Stretches.of([(1, Rows(6, 3), picture, 0), (8, Rows(4, 1, True), picture, 6)])
    expected = [
        (0, 0, 0),
        *[(1, 1, 1), (1, 1, 2), (1, 1, 3), (1, 2, 1), (1, 2, 2), (1, 2, 3)],
        (4, 4, 4),
        *[(5, 5, 5), (5, 6, 5), (5, 7, 5), (5, 8, 5)],
        *[(9, 9, 9), (10, 10, 10)],
    ]
    for cut in range(1, 14):
        spans = range(cut, 14), range(cut)
        positions = np.concatenate(spans).astype(np.int32)
        plain = {"tokens": positions * 0 + 7, "positions": positions, "ends": positions + 1}
        found = picture_inputs(plain, [(stretches, span) for span in spans], 1)
        order = positions.argsort()
        assert [*map(tuple, found["coordinates"][order].tolist())] == expected
        assert found["tokens"][order].tolist() == [7, *[0] * 6, 7, *[0] * 4, 7, 7]
        rows = found["pictures"][found["picked"], 0][order][found["pictured"][order] == 1]
        assert rows.tolist() == [*range(10)]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_the_same_however_they_come_about(name, tmp_path):
    """In chunks, in a batch, from a prefix, with drafts, and from a file."""
    with logits_seen() as logits:
        with seeing(name, tmp_path) as model:
            first = model.chat(CHAT, **REPLY)
            whole = first.prompt + first.tokens
            assert model.logits(whole)[-2].tobytes() in logits[tuple(whole[:-1])]
            with runs_taken() as runs:
                assert model.chat(CHAT, **REPLY).stats.cached_tokens == 224
            assert not runs
            model.save_state(tmp_path / "state", whole)
            assert not held(model)
        options = {"prefill_chunk": 9, "prefix_cache": False, "speculate": "ngram"}
        with seeing(name, tmp_path, back_off=False, **options) as model:
            prompt = model.chat(CHAT, max_tokens=0).prompt
            with scripted(whole, wrong_at=1):
                results = model.generate_batch([prompt, prompt], **REPLY)
            assert [x.tokens for x in results] == [first.tokens] * 2
            assert any(x.stats.accepted for x in results)
        with seeing(name, tmp_path) as model, runs_taken() as runs:
            restored = model.restore_state(tmp_path / "state")
            assert restored == whole
            assert model.chat(CHAT, **REPLY).stats.cached_tokens == 224
            model.save_state(tmp_path / "again", restored)
            held(model)
            assert model.generate(restored, **REPLY).stats.cached_tokens == 0
            assert not runs
    assert all(len(found) == 1 for found in logits.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_another_picture_is_a_miss_from_its_first_row(name, tmp_path):
    with seeing(name, tmp_path) as model:
        model.save_state(tmp_path / "state", model.chat(CHAT, max_tokens=0).prompt)
    other = [user("a" * 40, OTHER, "between", TALL, "What?")]
    with seeing(name, tmp_path) as model, runs_taken() as runs:
        assert model.chat(other, max_tokens=0).prompt == model.restore_state(tmp_path / "state")
        assert model.chat(other, **REPLY).stats.cached_tokens == 32 * (name == "attention")
        assert len(set(runs)) == 1


def test_a_state_that_ends_inside_rows_that_look_both_ways(tmp_path):
    chat = [user(WIDE, "abc"), user("What is it that you see in it?")]
    with logits_seen() as logits:
        with seeing("window", tmp_path) as model:
            model.save_state(tmp_path / "state", model.chat(chat[:1], max_tokens=0).prompt)
            held(model)
            model.chat(chat, **REPLY)
        with seeing("window", tmp_path) as model:
            model.restore_state(tmp_path / "state")
            assert model.chat(chat, **REPLY).stats.cached_tokens == 128
    assert all(len(found) == 1 for found in logits.values())


def test_a_picture_is_known_by_its_pixels_and_encoded_once(tmp_path):
    Image.fromarray(WIDE).save(file := io.BytesIO(), "png")
    with seeing("attention", tmp_path) as model, runs_taken() as runs:
        model.chat([user(WIDE, WIDE)], **REPLY)
        model.chat([user("Elsewhere: ", file.getvalue())], **REPLY)
        assert len(runs) == 10
    with seeing("attention", tmp_path, prefix_cache=False) as model, runs_taken() as runs:
        results = [model.chat([user(TALL)], **REPLY) for _ in range(2)]
        assert len(runs) == 4 and results[0].tokens == results[1].tokens


@pytest.mark.parametrize("name", FAMILIES[:2])
def test_only_rows_that_look_both_ways_see_later_ones(name, tmp_path):
    with seeing(name, tmp_path, prefill_chunk=16) as model, steps_of(model) as steps:
        prompts = (model.chat([user("ab", x, "c")], max_tokens=1).prompt for x in (WIDE, OTHER))
        one, other = map(model.logits, prompts)
    changed = (one != other).any(axis=1).nonzero()[0][0]
    assert changed == (3 if name == "window" else 152)
    parted = any(3 < start + count < 153 for step in steps for start, count in step)
    assert parted == (name != "window")


@pytest.mark.parametrize("name", FAMILIES[:2])
def test_a_pictures_rows_are_certain_in_prompt_logprobs(name, tmp_path):
    with seeing(name, tmp_path) as model:
        result = model.chat(CHAT, max_tokens=1, prompt_logprobs=1)
        logits = model.logits(result.prompt)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert [x.token for x in result.prompt_logprobs] == result.prompt[1:]
    for found, row in zip(result.prompt_logprobs, expected, strict=False):
        given = found.token == 256
        assert found.logprob == pytest.approx(0 if given else row[found.token], abs=1e-4)
        assert len(found.top) == (not given)


def test_replies_go_on_while_a_picture_is_encoded(tmp_path):
    with seeing("window", tmp_path) as model, runs_taken() as events:
        stream = model.generate("abc", stream=True, **LETTERS, max_tokens=200)
        next(stream)
        run = model._engine._runner.run

        def step(*arguments):
            events.append("step")
            return run(*arguments)

        with mock.patch.object(model._engine._runner, "run", step):
            model.chat([user(WIDE)], max_tokens=1)
    assert events[0] != "step" and events[1] == "step" and events[-1] == "step"


def test_ctrl_c_in_a_run_leaves_the_model_usable(tmp_path):
    with seeing("recurrent", tmp_path) as model:
        expected = model.chat(CHAT, **REPLY).tokens
    calls, run = iter(range(100)), Scheduler.run

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return run(*arguments)

    with seeing("recurrent", tmp_path) as model:
        with mock.patch.object(Scheduler, "run", interrupted), pytest.raises(KeyboardInterrupt):
            model.chat(CHAT, **REPLY)
        assert not held(model)
        assert model.chat(CHAT, **REPLY).tokens == expected


def test_a_projector_that_fails_ends_only_its_own_request(tmp_path):
    with seeing("attention", tmp_path) as model:
        stream = model.generate("abc", stream=True, **REPLY)
        next(stream)
        broken = mock.patch.object(Dots, "arrange", lambda *_: np.full((21, 64), np.nan))
        with broken, pytest.raises(ModelError, match="not finite"):
            model.chat([user(TALL)], **REPLY)
        assert len([*stream][-1].result.tokens) == 6


def test_a_step_that_decodes_takes_no_rows(tmp_path):
    with seeing("attention", tmp_path) as model:
        with mock.patch.object(PagedStep, "with_pictures", side_effect=AssertionError):
            model.generate_batch(["ab", "cd"], **REPLY)
        with load("attention") as plain:
            assert np.array_equal(model.logits([*range(40)]), plain.logits([*range(40)]))


def test_pictures_past_the_context_are_refused_before_any_work(tmp_path):
    with seeing("attention", tmp_path, context=200) as model, runs_taken() as runs:
        with pytest.raises(ContextError, match="first 2 pictures take 300 tokens"):
            model.chat([user(WIDE, OTHER, "not opened")])
        with pytest.raises(ContextError, match="has 213 tokens"):
            model.chat([user(WIDE, "a" * 60)], stream=True)
    assert not runs


def test_only_ids_that_carry_their_pictures_are_taken(tmp_path):
    with seeing("attention", tmp_path) as model, seeing("attention", tmp_path) as other:
        result = model.chat(CHAT, **REPLY)
        assert json.loads(json.dumps(dataclasses.asdict(result)))["prompt"] == result.prompt
        assert model.generate(copy.deepcopy(result).prompt, **REPLY).tokens == result.tokens
        shifted = result.prompt.copy()
        del shifted[0]
        for call, ids, problem in [
            (model.generate, result.prompt[:-1], "and not the picture"),
            (model.generate, model.detokenize(result.prompt), "and not the picture"),
            (model.logits, result.prompt + result.prompt, "and not the picture"),
            (model.logits, shifted, "were changed"),
            (other.generate, result.prompt, "another loaded model"),
            (model.embed, [result.prompt], "only text"),
        ]:
            with pytest.raises(InputError, match=problem):
                call(ids)
    with pytest.raises(FerruleError, match="closed"):
        model.chat(CHAT)


def test_a_state_with_pictures_needs_its_projector_and_must_be_sound(tmp_path):
    with seeing("attention", tmp_path) as model:
        model.save_state(path := tmp_path / "state", model.chat(CHAT, max_tokens=0).prompt)
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        header = json.loads(members["state.json"])
        first = header["pictures"][0]
        changes = [{"size": [9, 15]}, {"size": 3}, {"starts": [200]}, {"starts": []}]
        for pictures in [7, [first, first], *([first | change] for change in changes)]:
            with zipfile.ZipFile(tmp_path / "bad", "w") as archive:
                text = json.dumps(header | {"pictures": pictures})
                for name, data in (members | {"state.json": text}).items():
                    archive.writestr(name, data)
            with pytest.raises(InputError, match="damaged"):
                model.restore_state(tmp_path / "bad")
    for model in (load("attention"), seeing("attention", tmp_path, seed=1)):
        with model, pytest.raises(InputError, match="needs the mmproj that it was saved with"):
            model.restore_state(path)


def test_a_text_model_refuses_a_picture_without_opening_it():
    folder = seen("smolvlm").source
    assert sees(folder, None) and not sees(folder, False) and not sees(family("attention"), None)
    for model in (load("attention"), runtime.load(folder, "cpu", mmproj=False)):
        with model, pytest.raises(InputError, match="takes only text"):
            assert model.info.modalities == ("text",)
            model.chat([{"role": "user", "content": [{"type": "image", "image": "missing.png"}]}])


def test_a_projector_that_does_not_fit_says_why(tmp_path):
    path = tmp_path / "mmproj.gguf"
    for arguments, problem in [
        ({"width": 32}, "does not fit .* 32 wide, and the model's embeddings 64"),
        ({"width": 64, "name": "v.weight"}, "no tensor mm.weight"),
        ({"width": 64, "metadata": {"clip.has_vision_encoder": False}}, "no encoder of pictures"),
    ]:
        with pytest.raises(ModelError, match=problem):
            seeing("attention", tmp_path, mmproj=write_dots(path, **arguments))
    unknown = mock.patch.object(Dots, "placeholder", "<image>")
    with unknown, pytest.raises(ModelError, match=r"does not fit .* no token <image>"):
        seeing("attention", tmp_path)
    for mmproj, problem in [
        (write_dots(path, 64), "type is 'dots', and Ferrule runs only: .*idefics3"),
        (family("attention"), "no mmproj file"),
        (tmp_path / "missing.gguf", "no such file"),
        (True, "comes with no projector"),
        (3, "mmproj must be"),
    ]:
        with pytest.raises(FerruleError, match=problem):
            load("attention", mmproj=mmproj)
    with pytest.raises(ModelError, match="give this file as mmproj"):
        runtime.load(path, "cpu")


def test_a_fit_counts_the_projector_where_it_runs(monkeypatch):
    machine(monkeypatch, 64)
    folder = seen("smolvlm").source
    text, both = (estimate(folder, mmproj=choice)["fake:0"] for choice in (False, None))
    with planned(folder, mmproj_device="host") as fitted:
        nbytes = sum(x.nbytes for x in fitted.survey.sight.checkpoint.tensors.values())
        gpu, host = sorted(fitted.needs(), key=lambda need: need.host)
    assert both.weights - text.weights == host.weights == pytest.approx(nbytes, rel=0.02)
    assert gpu.weights == text.weights
    with runtime.load(folder, "fake", mmproj_device="host", strict=True) as model:
        assert model.placement.ops.keys() == {"fake:0", host.device}


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("meta", {"devices": ["cpu", "cpu"]}),
        ("auto", {"devices": ["cpu", "cpu+cpu"], "mmproj_device": "host"}),
    ],
)
def test_pictures_pass_through_groups_and_splits(backend, options):
    assert_seen(seen("smolvlm"), backend, **options)
