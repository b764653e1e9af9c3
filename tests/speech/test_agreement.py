"""Against transformers, which decodes all of a line's frames at once."""

import numpy as np
import pytest

from ferrule import runtime
from tests.speech.agreement import EXACT, TEXT, TOLERANCE, error, worst_error
from tests.speech.files import write_files
from tests.speech.oracle import FRAME, RATE, oracle, pieces, recording


def spoken(files, text, **options):
    with runtime.load(files[0], "cpu", **EXACT) as model:
        return model.speak(text, temperature=0, **options).samples


def test_a_cloned_voice_with_and_without_noise(files):
    assert worst_error(files, "cpu") < TOLERANCE


def test_a_stream_is_the_sound_of_one_call_and_of_one_decode(model):
    """Each line starts again from the stored voice, and the noise goes on."""
    lines = [TEXT, "She sells sea shells on the shore, the shells that she sells are hers."]
    options = {"voice": "marius", "seed": 1}
    streamed = [piece.samples for piece in model.speak(" ".join(lines), stream=True, **options)]
    assert {len(piece) for piece in streamed} == {FRAME}
    assert np.array_equal(np.concatenate(streamed), model.speak(" ".join(lines), **options).samples)
    expected = oracle().speak(lines, recording(3), temperature=0.3, seed=1)
    assert error(np.concatenate(streamed), expected) < TOLERANCE


@pytest.mark.slow
def test_a_line_that_never_ends_stops_at_the_cap(tmp_path):
    """With no voice at all, and for longer than the decoder's window."""
    endless = oracle(end_bias=-100)
    found = spoken(write_files(tmp_path, endless), "hello")
    assert len(found) == np.ceil((len(pieces().encode("Hello.")) / 3 + 2) * 12.5) * FRAME
    assert error(found, endless.speak(["Hello."])) < TOLERANCE


@pytest.mark.parametrize(
    ("pack", "line", "frames"),
    [
        ("english", "Hello.", 11),
        ("english_2026-01", " " * 8 + "Hello.", 11),
        ("french_24l", "Hello.", 14),
    ],
)
def test_a_pack_sets_the_padding_and_the_tail(tmp_path, pack, line, frames):
    eager = oracle(end_bias=100)
    found = spoken(
        write_files(tmp_path, eager, keys={"clip.gen.audio.model_variant": pack}), "hello"
    )
    assert len(found) == frames * FRAME
    assert error(found, eager.speak([line], after_end=frames - 7)) < TOLERANCE


@pytest.mark.slow
def test_a_drifting_head_in_a_pack_with_no_token_before_the_voice(tmp_path):
    drifting, voice = oracle("drifting"), np.pad(recording(0.4), (0, RATE // 2))
    files = write_files(tmp_path, drifting, voice_bos=False)
    found = spoken(files, TEXT, voice=runtime.Sound(voice, RATE))
    assert error(found, drifting.speak([TEXT], voice, voice_bos=False)) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"devices": ["cpu", "cpu"]}, {"devices": ["cpu"] * 3, "mmproj_device": "host"}]
)
def test_on_a_group(files, options):
    assert worst_error(files, "meta", **options) < TOLERANCE


@pytest.mark.slow
def test_as_primitives(files):
    unfused = ["im2col", "col2im", "attention", "glu", "rope", "rms_norm", "cache_write"]
    assert worst_error(files, "cpu", unfused=unfused) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("matrices", "limit"), [("F16", 0.02), ("BF16", 0.1), ("Q8_0", 0.3)])
def test_smaller_types_only_round(tmp_path, matrices, limit):
    """Rounding could move the end of speech, so this model ends at once."""
    eager = oracle(end_bias=100)
    files = write_files(tmp_path, eager, matrices=matrices)
    with runtime.load(files[0], "cpu", threads=1, strict=True) as model:
        found = model.speak(TEXT, voice=runtime.Sound(recording(1), RATE), temperature=0)
    assert error(found.samples, eager.speak([TEXT], recording(1))) < limit
