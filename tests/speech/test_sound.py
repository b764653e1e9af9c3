"""Sound files, as people have them."""

import io
import os
import wave

import numpy as np
import pytest
import soundfile

from ferrule.engine.speech.voices import open_voice
from ferrule.errors import InputError
from ferrule.media.sound import open_sound
from ferrule.runtime import Sound
from tests.speech.oracle import RATE, recording


def file_of(samples, rate, container="WAV", encoding="FLOAT"):
    soundfile.write(file := io.BytesIO(), samples, rate, encoding, format=container)
    return file.getvalue()


@pytest.mark.parametrize(
    ("rate", "channels", "container", "encoding", "limit"),
    [
        (8000, 1, "WAV", "PCM_U8", 0.02),
        (11_025, 1, "AIFF", "PCM_16", 1e-4),
        (44_100, 2, "FLAC", "PCM_24", 1e-4),
        (44_101, 1, "WAV", "DOUBLE", 1e-4),
        (192_000, 6, "WAVEX", "PCM_32", 1e-4),
        (48_000, 2, "OGG", "VORBIS", 0.1),
        (44_100, 2, "MP3", "MPEG_LAYER_III", 0.1),
    ],
)
def test_any_rate_and_channel_count(tmp_path, rate, channels, container, encoding, limit):
    gains = np.linspace(0.8, 1.2, channels) if channels > 1 else [1]
    path = tmp_path / "a voice é.raw"
    path.write_bytes(file_of(np.outer(recording(1, rate), gains), rate, container, encoding))
    assert np.abs(open_voice(path).samples - recording(1)).max() < limit


def test_a_long_mp3_of_variable_rate_is_decoded_as_in_one_read():
    file = file_of(np.outer(recording(14, 44_100), [1, 1]), 44_100, "MP3", "MPEG_LAYER_III")
    whole = soundfile.read(io.BytesIO(file))[0].mean(axis=1)
    assert np.abs(open_sound(file, 44_100, 30).samples - whole).max() < 1e-6


def test_what_is_too_high_for_the_new_rate_is_removed():
    whistle = np.sin(np.arange(48_000) * 2 * np.pi * 15 / 48) * np.hanning(48_000) / 5
    found = open_voice(Sound(recording(1, 48_000) + whistle, 48_000))
    assert np.abs(found.samples - recording(1)).max() < 1e-4


def test_floats_at_the_scale_of_integers():
    assert np.abs(open_voice(file_of(recording(1) * 32768, RATE)).samples).max() == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "cannot be read as sound"),
        (b"<html>Not found</html>", "cannot be read as sound"),
        (file_of(recording(1), RATE)[:30], "cannot be read as sound"),
        (file_of(np.zeros(0), RATE), "has no samples"),
        (file_of(np.zeros(99), RATE), "empty or silent"),
        (file_of(np.full(99, np.nan), RATE), "NaN or infinite"),
        (file_of(np.ones(99), 1), "sample rate of 1,"),
        (file_of(np.ones(8000 * 30 + 1), 8000, "FLAC", "PCM_16"), "longer than 30 seconds"),
        (Sound(np.ones((9, 2)), RATE), "flat array of floats"),
        (Sound(np.ones(9), 0), "sample rate of 0"),
        ("missing.wav", "no such file"),
        ("a\0.wav", "null"),
        (".", "not a regular file"),
    ],
    ids=range(13),
)
def test_a_bad_voice_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        open_voice(source)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    with pytest.raises(InputError, match="not a regular file"):
        open_voice(tmp_path / "pipe.wav")


def test_saving(tmp_path):
    sound = Sound(recording(1), RATE)
    sound.save(tmp_path / "a.WAV")
    with wave.open(str(tmp_path / "a.WAV")) as file:
        assert file.getparams()[:4] == (1, 2, RATE, RATE)
        assert (
            np.abs(np.frombuffer(file.readframes(RATE), "<i2") / 32767 - sound.samples).max() < 2e-5
        )
    for name in ("a.flac", "a.mp3", "a.opus"):
        sound.save(tmp_path / name)
        assert np.corrcoef(soundfile.read(tmp_path / name)[0], sound.samples)[0, 1] > 0.95
    for name, message in ("a.txt", r"one of \.wav"), ("no/a.wav", "no folder"):
        with pytest.raises(InputError, match=message):
            sound.save(tmp_path / name)
    for bad in Sound(np.zeros((9, 2)), RATE), Sound(np.zeros(9), 24e3):
        with pytest.raises(InputError, match="The sound"):
            bad.save(tmp_path / "b.wav")
    assert len(list(tmp_path.iterdir())) == 4
