"""`speak`, as a Python user meets it."""

import gc
import itertools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ferrule import FerruleError, runtime
from ferrule.errors import InputError, ModelError
from tests.models.tiny import write_llama
from tests.speech.agreement import TEXT
from tests.speech.files import write_files
from tests.speech.oracle import RATE, oracle, recording


def said(model, text="Hello there.", **options):
    return model.speak(text, **{"seed": 1} | options).samples.tobytes()


def held(model):
    stages = model._speaker._stages
    caches = stages.backbone, stages.decoder, stages.encoder
    for cache in caches:
        cache.sweep()
    return [pages.held for cache in caches for pages in cache.pages]


def test_a_seed_repeats_and_no_seed_does_not(model):
    assert said(model) == said(model) != said(model, seed=2)
    assert said(model, seed=None) != said(model, seed=None)
    assert said(model, seed=None, temperature=0) == said(model, temperature=0)


def test_voices(model, wav):
    assert model.voices == ("alba", "marius")
    assert said(model) == said(model, voice="alba") != said(model, voice="marius")
    forms = wav, str(wav), wav.read_bytes(), runtime.Sound(recording(1), RATE)
    assert len({said(model, voice=form) for form in forms}) == 1
    with pytest.raises(InputError, match=r"no voice 'albo'.*alba, marius"):
        model.speak("Hi", voice="albo", stream=True)


@pytest.mark.slow
def test_a_voice_sounds_the_same_once_it_has_been_dropped(model):
    first = said(model, voice="marius")
    for index in range(9):
        next(model.speak("Hi", voice=runtime.Sound(recording(0.1 + index / 99), RATE), stream=True))
    assert not any(held(model))
    assert said(model, voice="marius") == first


def test_streams_and_threads_do_not_disturb_each_other(model):
    jobs = [("marius", "Hello there."), ("marius", TEXT), ("alba", "How are you?")]
    alone = [said(model, text, voice=voice) for voice, text in jobs]
    streams = [model.speak(text, voice=voice, seed=1, stream=True) for voice, text in jobs]
    turns = zip(*itertools.zip_longest(*streams), strict=True)
    assert [b"".join(x.samples.tobytes() for x in own if x) for own in turns] == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda job: said(model, job[1], voice=job[0]), jobs)) == alone


def test_a_dropped_stream_frees_its_cache_and_nothing_is_planned_again(model):
    said(model, voice="marius")
    before, stream = held(model), model.speak(TEXT, voice="marius", stream=True)
    next(stream)
    assert held(model) != before
    del stream
    assert held(model) == before
    assert model._scheduler.compiled == 4


def test_a_nul_and_control_codes_are_kept(model):
    assert len({said(model, text) for text in ("a", "ab", "a b", "a\0b", "a\x1bb")}) == 5


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "nothing to say"),
        (" \n\t\ufeff\0\x07", {}, "nothing to say"),
        ("a" * 100_001, {}, "over 100,000 characters"),
        (b"Hi", {}, "must be a str, not bytes"),
        ("a\ud800", {}, "lone surrogate"),
        ("Hi", {"temperature": float("nan")}, "temperature must be a number from 0 to 10"),
        ("Hi", {"seed": -1}, "seed must be an integer"),
        ("Hi", {"top_k": 1}, "no option 'top_k'"),
        ("Hi", {"voice": 3}, "A sound is a path"),
    ],
    ids=range(9),
)
def test_a_stream_is_refused_when_it_is_asked_for(model, text, options, message):
    with pytest.raises(InputError, match=message):
        model.speak(text, stream=True, **options)


def test_each_kind_of_model_refuses_the_others_calls(model, files, tmp_path):
    for call in (
        lambda: model.generate("Hi"),
        lambda: model.chat([{"role": "user", "content": "Hi"}]),
        lambda: model.generate_batch(["Hi"]),
        lambda: model.logits([1]),
        lambda: model.embed(["Hi"]),
        lambda: model.save_state(tmp_path / "state", "Hi"),
        lambda: model.restore_state(tmp_path / "state"),
    ):
        with pytest.raises(ModelError, match="is a speech model"):
            call()
    assert model.detokenize(model.tokenize("Hello é")) == "Hello é"
    llama = write_llama(tmp_path / "llama.gguf")
    with runtime.load(llama, "cpu") as writer, pytest.raises(ModelError, match="cannot speak"):
        writer.speak("Hi")
    with pytest.raises(ModelError, match="mmproj-pocket"):
        runtime.load(llama, "cpu", mmproj=files[1])
    with pytest.raises(ModelError, match="is no pockettts_gen"):
        runtime.load(files[0], "cpu", mmproj=llama)
    with pytest.raises(InputError, match="lora is for text"):
        runtime.load(files[0], "cpu", lora=llama)


def test_the_projector_is_found_beside_the_model(files, tmp_path):
    path = shutil.copy(files[0], tmp_path / "f16.gguf")
    with pytest.raises(ModelError, match="is none beside it"):
        runtime.load(path, "cpu")
    shutil.copy(files[1], tmp_path / "mmproj-a.gguf")
    (tmp_path / "mmproj-broken.gguf").write_bytes(b"No model.")
    runtime.load(path, "cpu").close()
    shutil.copy(files[1], tmp_path / "mmproj-b.gguf")
    with pytest.raises(ModelError, match="are several beside it"):
        runtime.load(path, "cpu")
    with pytest.raises(InputError, match="no sound without its projector"):
        runtime.load(path, "cpu", mmproj=False)


def test_a_pack_without_an_encoder_has_only_its_own_voices(tmp_path, wav):
    voices, keys = dict.fromkeys("ab", recording(0.2)), {"clip.gen.audio.default_voice": "b"}
    path, _ = write_files(tmp_path, oracle(), voices=voices, clones=False, keys=keys)
    with runtime.load(path, "cpu") as model:
        assert model.voices == ("b", "a")
        with pytest.raises(InputError, match=r"no voice encoder.*b, a"):
            model.speak("Hi", voice=wav)
        next(stream := model.speak("Hi", stream=True))
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    for call in (lambda: next(stream), lambda: model.speak("Hi", stream=True)):
        with pytest.raises(FerruleError, match="closed"):
            call()


def cut(name, index):
    return lambda tensors: tensors.update({name: tensors[name][index]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"clip.gen.audio.projection_dim": 64}}, "64 wide, and this one is 128"),
        ({"keys": {"clip.gen.audio.attention.head_count": 0}}, "head_count is 0"),
        ({"keys": {"clip.audio.attention.head_count": 3}}, "3 heads do not divide"),
        ({"keys": {"clip.audio.block_count": 2**24}}, r"no tensor a\.blk\.2"),
        ({"keys": {"pockettts.block_count": 1}}, r"no place for \d+ of its tensors"),
        ({"change": cut("token_embd.weight", np.s_[:100])}, "embeddings for 100"),
        ({"change": cut("a.gen.emb_std", np.s_[:1])}, r"emb_std has shape \[1\]"),
        ({"change": cut("a.gen.wav.upsample.weight", np.s_[..., :8])}, r"must have \[128, 1, 32\]"),
        ({"change": cut("a.seanet.blk.1.scale_conv.weight", np.s_[..., :3])}, "scale_conv"),
        ({"change": cut("a.gen.flow.blk.0.ada.weight", np.s_[:96])}, r"must have \[144, 48\]"),
        ({"change": lambda t: t.pop("a.gen.flow.blk.0.up.weight")}, "no place for"),
        ({"change": lambda t: t.update({"voice.x": np.ones((3, 64), "f")})}, "voice.x has shape"),
        ({"change": lambda t: t.update({"voice.x": np.ones((999, 128), "f")})}, "999 frames"),
    ],
)
def test_a_malformed_size_is_named(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        runtime.load(write_files(tmp_path, oracle(), **changes)[0], "cpu")


def test_damaged_weights_give_an_error_and_no_noise(tmp_path):
    def damage(tensors):
        tensors["a.gen.emb_mean"] = tensors["a.gen.emb_mean"] * np.nan

    with runtime.load(write_files(tmp_path, oracle(), change=damage)[0], "cpu") as model:
        with pytest.raises(ModelError, match="NaN or infinite"):
            model.speak("Hi")
        assert not any(held(model))


@pytest.mark.slow
def test_text_imports_none_of_it():
    code = "import sys, ferrule.cli.app; sys.exit(any(map(sys.modules.get, sys.argv[1:])))"
    unwanted = "soundfile", "ferrule.engine.speech", "ferrule.models.pocket_tts"
    subprocess.run([sys.executable, "-c", code, *unwanted], check=True)
