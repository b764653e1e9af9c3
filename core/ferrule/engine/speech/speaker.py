"""The loop of speech. Threads that share it take turns, a frame at a time."""

from __future__ import annotations

import hashlib
import math
import weakref
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import default_rng  # Not on first use: its import swallows a signal's exception.

from ferrule.engine.cache import PAGE_SIZE
from ferrule.engine.paged import Tokens
from ferrule.engine.speech.graphs import ROW, VOICE_FRAMES
from ferrule.engine.speech.parts import Parts
from ferrule.engine.speech.script import Line
from ferrule.engine.speech.stages import Stages
from ferrule.engine.speech.voices import ending_on_pause
from ferrule.engine.turns import Turns
from ferrule.errors import ModelError
from ferrule.ir import Array
from ferrule.media.sound import Sound
from ferrule.models.pocket_codec import FRAME, SAMPLE_RATE
from ferrule.models.pocket_tts import END_THRESHOLD, LEAST_FRAMES
from ferrule.scheduler import Guard

_KEPT_VOICES = 8
_FADE_IN = np.linspace(0, 1, SAMPLE_RATE // 200, dtype=np.float32)
"""A decoder with no past starts on a click."""


@dataclass(frozen=True)
class _Voice:
    ids: list[int]
    rows: Array
    primed: Tokens
    """As many of them as fill whole pages of the cache."""


class Speaker:
    def __init__(self, parts: Parts, stages: Stages) -> None:
        self._stages = stages
        self._stored = parts.voices
        self._audio_bos, self._voice_bos = parts.audio_bos, parts.voice_bos
        self._latent = parts.generator.latent
        self._kept: dict[str | bytes, _Voice] = {}
        """By name or by digest, with the one that was used last at the end."""
        self.guard = Guard("model", stages.close)
        self._turns = Turns(self.guard)
        weakref.finalize(self, self.guard.close).atexit = False

    def frames(
        self, lines: Iterable[Line], voice: str | Sound | None, temperature: float, seed: int | None
    ) -> Generator[Array, None, None]:
        """Each line starts again from the voice, with a decoder that has no past."""
        stages, sequence, random = self._stages, Tokens([]), default_rng(seed)

        def noise() -> Array:
            return random.standard_normal((1, self._latent), np.float32) * math.sqrt(temperature)

        try:
            if voice is not None:
                self._start(sequence, voice)
            start = sequence.cached
            for line in lines:
                stages.backbone.rewind(sequence, start)
                self._turns.call(stages.prompt, sequence, line.ids)
                yield from self._line(sequence, line, (noise() for _ in range(line.most_frames)))
        finally:
            stages.backbone.drop(sequence)

    def _line(self, sequence: Tokens, line: Line, noises: Iterator[Array]) -> Iterator[Array]:
        decoded, token, last = Tokens([]), self._audio_bos, line.most_frames
        latent = np.zeros((1, self._latent), np.float32)
        try:
            for index, noise in enumerate(noises):
                latent, end, samples = self._turns.call(
                    self._frame, sequence, decoded, token, latent, noise
                )
                if not index:
                    samples[: len(_FADE_IN)] *= _FADE_IN
                yield samples
                if index >= LEAST_FRAMES and end > END_THRESHOLD:
                    last = min(last, index + line.tail - 1)
                if index == last:
                    return
                token = ROW
        finally:
            self._stages.decoder.drop(decoded)

    def _frame(
        self, sequence: Tokens, decoded: Tokens, token: int, last: Array, noise: Array
    ) -> tuple[Array, float, Array]:
        latent, end = self._stages.frame(sequence, token, last, noise)
        samples = self._stages.sound(decoded, latent)
        if not np.isfinite(samples).all():
            raise ModelError(
                "The model gave samples that are NaN or infinite. Its files are probably damaged: "
                "fetch or convert them again."
            )
        return latent, end, samples.clip(-1, 1)

    def _start(self, sequence: Tokens, voice: str | Sound) -> None:
        key = voice if isinstance(voice, str) else hashlib.sha256(voice.samples.data).digest()
        if kept := self._kept.get(key):
            ids, rows = kept.ids, kept.rows
        else:
            rows = self._stored[voice]() if isinstance(voice, str) else self._encoded(voice.samples)
            ids = [ROW] * len(rows)
            if rows.ndim == 2:  # Keys and values have that token's among them.
                ids, rows = self._voice_bos + ids, np.pad(rows, ((len(self._voice_bos), 0), (0, 0)))
        self._turns.call(self._resume, sequence, key, ids, rows)

    def _resume(self, sequence: Tokens, key: str | bytes, ids: list[int], rows: Array) -> None:
        """A voice takes the same steps whether or not it was kept, and so gives the same sound."""
        stages = self._stages
        voice = self._kept.pop(key) if key in self._kept else self._primed(ids, rows)
        self._kept[key] = voice
        if len(self._kept) > _KEPT_VOICES:
            stages.backbone.release(self._kept.pop(next(iter(self._kept))).primed)
        stages.fork(voice.primed, sequence)
        stages.prompt(sequence, voice.ids[sequence.cached :], voice.rows[sequence.cached :])

    def _primed(self, ids: list[int], rows: Array) -> _Voice:
        voice, whole = _Voice(ids, rows, Tokens([])), len(ids) - len(ids) % PAGE_SIZE
        try:
            self._stages.prompt(voice.primed, ids[:whole], voice.rows[:whole])
        except BaseException:
            self._stages.backbone.drop(voice.primed)
            raise
        return voice

    def _encoded(self, samples: Array) -> Array:
        """The encoder is causal, so the silence that fills its last run changes no row."""
        samples, sequence, run = ending_on_pause(samples), Tokens([]), VOICE_FRAMES * FRAME
        runs = np.pad(samples, (0, -len(samples) % run)).reshape(-1, run, 1)
        try:
            rows = [self._turns.call(self._stages.voice, sequence, each) for each in runs]
        finally:
            self._stages.encoder.drop(sequence)
        return np.concatenate(rows)[: -(-len(samples) // FRAME)]
