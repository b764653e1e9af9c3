"""A speech model's two files, checked by themselves and against each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ferrule import ir
from ferrule.engine.cache import CacheLayout
from ferrule.engine.speech import graphs
from ferrule.engine.speech.packs import Pack, pack_named
from ferrule.engine.speech.script import MOST_TOKENS, frame_cap
from ferrule.engine.step import PagedStep
from ferrule.errors import ModelError
from ferrule.ir import Array, Dim
from ferrule.models.pocket_tts import (
    AUDIO_BOS,
    VOICE_BOS,
    Backbone,
    Generator,
    VoiceEncoder,
)
from ferrule.models.registry import SPEAKS
from ferrule.nn import Settings, Weights
from ferrule.nn.tracing import refuse_unused, tracing
from ferrule.text import Tokenizer
from ferrule.weights import Checkpoint, pocket_folder

CONTEXT = 1024
"""It holds a voice, a line and the line's frames."""
_MOST_VOICE_ROWS = CONTEXT - 1 - MOST_TOKENS - frame_cap(MOST_TOKENS)
_GENERATOR, _ENCODER, _VOICE = "clip.gen.audio", "clip.audio", "voice."
_TRIAL = CacheLayout(ir.F32, 1, chunk=1)


@dataclass(frozen=True)
class Parts:
    backbone: Backbone
    generator: Generator
    encoder: VoiceEncoder | None
    tokenizer: Tokenizer
    pack: Pack
    voices: Mapping[str, Callable[[], Array]]
    """Those that it comes with, of which the first is the default. Each gives its frames'
    embeddings, or if the model `recalls`, the keys and values that they leave."""
    recalls: bool

    @property
    def audio_bos(self) -> int:
        return self.tokenizer.markers[AUDIO_BOS]

    @property
    def voice_bos(self) -> list[int]:
        """Some packs have none."""
        return [self.tokenizer.markers[VOICE_BOS]] if VOICE_BOS in self.tokenizer.markers else []


def is_projector(metadata: Mapping[str, Any]) -> bool:
    return metadata.get(f"{_GENERATOR}.projector_type") == "pockettts_gen"


def read_parts(model: Checkpoint, projector: Checkpoint) -> Parts:
    tokenizer, weights = Tokenizer(model.metadata), Weights(model.tensors)
    with tracing(f"Cannot run {model.path}"):
        backbone = Backbone(Settings(model.metadata, SPEAKS), weights)
        step = PagedStep(Dim("tokens", 1), Dim("sequences", 1), _TRIAL)
        backbone.hidden(backbone.embed(step.tokens), step)
        if AUDIO_BOS not in tokenizer.markers:
            raise ModelError(f"its vocabulary has no {AUDIO_BOS}")
        if tokenizer.size > backbone.vocabulary:
            raise ModelError(
                f"it has {tokenizer.size:,} tokens, and embeddings for {backbone.vocabulary:,}"
            )
        refuse_unused(weights.unused(), "pocket-tts")
    metadata, width, encoder = projector.metadata, backbone.cfg.width, None
    weights = Weights(projector.tensors)
    with tracing(f"Cannot use {projector.path} as the projector of {model.path}"):
        if not is_projector(metadata):
            raise ModelError("it is no pockettts_gen. Give the mmproj of the same conversion")
        pack = pack_named(str(metadata.get(f"{_GENERATOR}.model_variant")))
        settings = Settings(metadata, _GENERATOR)
        if (given := settings.count("projection_dim")) != width:
            raise ModelError(f"it is for a model that is {given} wide, and this one is {width}")
        generator = Generator(settings, weights, width)
        graphs.frame_graph(backbone, generator, _TRIAL)
        graphs.sound_graph(generator, _TRIAL)
        if metadata.get(f"{_ENCODER}.projector_type") == "pockettts_spkenc":
            encoder = VoiceEncoder(Settings(metadata, _ENCODER), weights, width)
            graphs.voice_graph(encoder, _TRIAL)
        voices = _stored_voices(projector, weights, width)
        refuse_unused(weights.unused(), "pocket-tts")
    if files := pocket_folder.voice_files(model.path):
        read = partial(pocket_folder.read_voice, layers=backbone.cfg.layers, width=width)
        voices = {name: partial(read, file, most=_MOST_VOICE_ROWS) for name, file in files.items()}
    default = metadata.get(f"{_GENERATOR}.default_voice", pack.voice)
    voices = dict(sorted(voices.items(), key=lambda voice: voice[0] != default))
    return Parts(backbone, generator, encoder, tokenizer, pack, voices, bool(files))


def _stored_voices(
    projector: Checkpoint, weights: Weights, width: int
) -> dict[str, Callable[[], Array]]:
    voices: dict[str, Callable[[], Array]] = {}
    for name in projector.tensors:
        if name.startswith(_VOICE):
            if (count := weights.tensor(name, None, width).type.bounds[0]) > _MOST_VOICE_ROWS:
                raise ModelError(f"its {name} has {count:,} frames, and {_MOST_VOICE_ROWS} fit")
            rows = np.array(projector.tensors[name].values())  # A copy, so that the file can close.
            voices[name.removeprefix(_VOICE)] = rows.copy
    return voices
