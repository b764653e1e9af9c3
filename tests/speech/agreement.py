"""How far a backend's speech is from transformers'."""

import functools

import numpy as np

from ferrule import runtime
from tests.speech.oracle import RATE, oracle, recording

TOLERANCE = 1e-3
"""For the worst sample, as a share of the samples' spread."""
EXACT = {"threads": 1, "strict": True, "kv_type": "f32", "deterministic": True}
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps."


def error(found, expected):
    assert found.shape == expected.shape
    return float(np.abs(found - expected).max() / expected.std())


@functools.cache
def _expected(text, seconds, temperature):
    return oracle().speak([text], recording(seconds), temperature, seed=5)


def worst_error(files, backend, text=TEXT, seconds=2.9, temperatures=(0, 0.3), **options):
    """With a cloned voice. That of the default fills a page of the cache, and passes a window."""
    voice, errors = runtime.Sound(recording(seconds), RATE), []
    with runtime.load(files[0], backend, mmproj=files[1], **EXACT | options) as model:
        for temperature in temperatures:
            sound = model.speak(text, voice=voice, temperature=temperature, seed=5)
            errors.append(error(sound.samples, _expected(text, seconds, temperature)))
        assert not model.placement.fallbacks
    return max(errors)
