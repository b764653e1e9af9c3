"""A folder of safetensors, as Kyutai releases each language."""

import contextlib
import random

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ferrule import runtime
from ferrule.errors import InputError, ModelError
from ferrule.weights.sentencepiece_model import read_unigram
from tests.speech.agreement import EXACT, TEXT, TOLERANCE, error, worst_error
from tests.speech.oracle import oracle, pieces, recording
from tests.speech.release import write_original, write_voice


def test_a_cloned_voice(tmp_path):
    folder = write_original(tmp_path / "english")
    assert worst_error((folder, None), "cpu", temperatures=[0.3]) < TOLERANCE


def test_without_cloning_its_voices_are_keys_and_values(tmp_path, wav):
    def no_encoder(tensors):
        tensors.update({k: 0 * v for k, v in tensors.items() if k.startswith("mimi.encoder")})

    folder = write_original(tmp_path / "french_24l", no_encoder)
    write_voice(good := folder / "embeddings/estelle.safetensors", recording(3))
    cut = {name: values for name, values in load_file(good).items() if "layers.0" in name}
    save_file(cut, good.with_stem("another"))
    old = {
        name.replace("offset", "current_end"): np.zeros(x, "f4") if "offset" in name else x
        for name, x in load_file(good).items()
    }
    save_file(old, good.with_stem("old"))
    good.with_stem("._estelle").write_bytes(b"macOS")
    (folder / "config.json").write_text('{"model_type": "pocket_tts"}')
    with runtime.load(folder, "cpu", **EXACT) as model:
        assert model.voices == ("estelle", "another", "old")
        found = model.speak(TEXT, temperature=0).samples
        with pytest.raises(ModelError, match=r"other\.safetensors is no voice"):
            model.speak("Hi", voice="another")
        assert np.array_equal(model.speak(TEXT, voice="old", temperature=0).samples, found)
        with pytest.raises(InputError, match="exported voice"):
            model.speak("Hi", voice=good)
        with pytest.raises(InputError, match="no voice encoder"):
            model.speak("Hi", voice=wav)
    assert error(found, oracle().speak([TEXT], recording(3), after_end=7)) < TOLERANCE


def test_what_it_would_run_wrongly_is_refused(tmp_path):
    extra = {"flow_lm.transformer.layers.0.layer_scale_1.scale": np.ones(128, np.float32)}
    (write_original(tmp_path / "bare") / "tokenizer.model").unlink()
    for folder, message in [
        (write_original(tmp_path / "scaled", lambda x: x.update(extra)), "no place for its flow"),
        (write_original(tmp_path / "english_7m_2026-10"), "small releases"),
        (tmp_path / "bare", r"tokenizer\.model"),
    ]:
        with pytest.raises(ModelError, match=message):
            runtime.load(folder, "cpu")


@pytest.mark.slow
def test_any_missing_or_misshapen_tensor_is_refused(tmp_path):
    """One in eight is tried. A bias may be missing, as a layer can do without one."""
    whole = load_file((folder := write_original(tmp_path / "english")) / "model.safetensors")
    for name in [
        "flow_lm.conditioner.embed.weight",
        "mimi.quantizer.output_proj.weight",
        *sorted(whole)[::8],
    ]:
        rest = {key: values for key, values in whole.items() if key != name}
        misshapen = [
            rest | {name: whole[name][..., None][:0]},
            rest | {name: whole[name].ravel()[:1]},
        ]
        for tensors in misshapen[: 1 + (whole[name].size > 1)] + [rest] * name.endswith("weight"):
            save_file(tensors, folder / "model.safetensors")
            with pytest.raises(ModelError):
                runtime.load(folder, "cpu")


def test_a_damaged_tokenizer_is_read_or_refused(tmp_path):
    data, draw = pieces().serialized_model_proto(), random.Random(0)
    (path := tmp_path / "tokenizer.model").write_bytes(data[:-3])
    with pytest.raises(ModelError, match="cut short or damaged"):
        read_unigram(path)
    for _ in range(100):
        at = draw.randrange(len(data))
        path.write_bytes(data[:at] + draw.randbytes(2) + data[at + 2 :])
        with contextlib.suppress(ModelError):
            assert read_unigram(path)["model"] == "t5"
