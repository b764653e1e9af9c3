"""A loaded model that speaks: text and a voice in, sound out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from ferrule.engine import check
from ferrule.engine.info import describe
from ferrule.engine.intake import Intake
from ferrule.engine.loop import Engine
from ferrule.engine.model import Model
from ferrule.engine.options import parse
from ferrule.engine.speech.parts import CONTEXT, Parts
from ferrule.engine.speech.script import Script
from ferrule.engine.speech.speaker import Speaker
from ferrule.engine.speech.stages import Stages
from ferrule.engine.speech.voices import open_voice
from ferrule.errors import InputError, ModelError
from ferrule.ir import Array
from ferrule.media.sound import Sound, SoundSource
from ferrule.models.pocket_codec import SAMPLE_RATE
from ferrule.scheduler import Placement
from ferrule.weights import Checkpoint


@dataclass(frozen=True)
class SpeechOptions:
    temperature: float = 0.3
    """The variance of the noise that the flow head starts from."""
    seed: int | None = None

    def __post_init__(self) -> None:
        check.number(self, "temperature", 0, 10)
        check.integer(self, "seed", 0, optional=True)


class SpeechModel(Model):
    def __init__(self, checkpoint: Checkpoint, parts: Parts, stages: Stages) -> None:
        self._speaker = Speaker(parts, stages)
        self._scheduler = stages.backbone.scheduler
        self._tokenizer = parts.tokenizer
        self._script = Script(parts.tokenizer, parts.pack)
        self._clones = parts.encoder is not None
        self._checkpoint = self._saved = None
        self.voices = tuple(parts.voices)
        self.fitted = {}
        self.info = describe(checkpoint, CONTEXT, parts.backbone.vocabulary)

    @property
    def placement(self) -> Placement:
        return self._scheduler.placement

    def tokenize(
        self, text: str, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        return self._tokenizer.encode(text, add_special, parse_special)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids)

    def close(self) -> None:
        self._speaker.guard.close()

    def _check(self) -> None:
        self._speaker.guard.check()
        self._scheduler.check()

    def _speak(
        self, text: str, voice: SoundSource | None, stream: bool, given: Mapping[str, Any]
    ) -> Sound | Generator[Sound, None, None]:
        """All is checked here, so that a stream fails when it is asked for."""
        options, lines = parse(SpeechOptions, given), self._script.lines(text)
        self._check()
        frames = self._speaker.frames(lines, self._voice(voice), options.temperature, options.seed)
        return _pieces(frames) if stream else Sound(np.concatenate(list(frames)), SAMPLE_RATE)

    def _voice(self, voice: SoundSource | None) -> str | Sound | None:
        if voice is None:
            return next(iter(self.voices), None)
        if isinstance(voice, str) and voice in self.voices:
            return voice
        if isinstance(voice, str | os.PathLike) and os.fspath(voice).endswith(".safetensors"):
            raise InputError(
                f"{voice} is an exported voice. Put it in the embeddings folder of a release, and "
                "give its name."
            )
        names = f"one of its own voices: {', '.join(self.voices)}" if self.voices else ""
        if not self._clones:
            raise InputError(
                "This model's projector has no voice encoder, so it cannot take a recording. "
                + (f"Name {names}." if names else "Leave the voice out.")
            )
        if names and isinstance(voice, str) and not os.path.lexists(os.path.expanduser(voice)):  # noqa: PTH111
            raise InputError(f"There is no voice {voice!r:.200}. Give a sound file, or {names}.")
        return open_voice(voice)

    # Every call for text goes through one of these two.
    @cached_property
    def _engine(self) -> Engine:  # type: ignore[override]
        self._refuse_text()

    @cached_property
    def _intake(self) -> Intake:  # type: ignore[override]
        self._refuse_text()

    def _refuse_text(self) -> NoReturn:
        raise ModelError(
            f"{self.info.path} is a speech model: it writes and embeds no text. Use speak(), or "
            "`ferrule speak`."
        )


def _pieces(frames: Generator[Array, None, None]) -> Generator[Sound, None, None]:
    with contextlib.closing(frames):
        for samples in frames:
            yield Sound(samples, SAMPLE_RATE)
