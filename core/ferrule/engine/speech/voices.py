"""A recording, as the voice encoder wants it."""

from __future__ import annotations

import numpy as np

from ferrule.ir import Array
from ferrule.media.sound import Sound, SoundSource, open_sound
from ferrule.models.pocket_codec import SAMPLE_RATE

MAX_SECONDS = 30

_BEAT = SAMPLE_RATE // 50
"""Loudness is measured over, and the end fades for, so many samples."""
_PAUSE = 4 * _BEAT
_SILENCE = 10 ** (-35 / 10)
"""As a share of the loudest beat's power."""


def open_voice(source: SoundSource) -> Sound:
    return open_sound(source, SAMPLE_RATE, MAX_SECONDS)


def ending_on_pause(samples: Array) -> Array:
    """The model goes on with a word that a voice breaks off in, and waits after a long silence."""
    if not (beats := len(samples) // _BEAT):
        return samples
    power = np.square(samples[: beats * _BEAT].reshape(beats, _BEAT), dtype=np.float64).mean(axis=1)
    end = (1 + np.flatnonzero(power >= power.max() * _SILENCE)[-1]) * _BEAT
    ended = np.pad(samples[:end], (0, _PAUSE))
    ended[end - _BEAT : end] *= np.linspace(1, 0, _BEAT)
    return ended
