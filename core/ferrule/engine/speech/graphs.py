"""The graphs of speech: a prompt, a frame, the frame's sound, and a stretch of a voice."""

from __future__ import annotations

from typing import cast

import numpy as np

from ferrule import ir
from ferrule.engine.cache import STATES, CacheLayout
from ferrule.engine.step import PagedStep
from ferrule.ir import I32, Dim, Graph, Tensor
from ferrule.models.pocket_codec import FRAME, TOKENS
from ferrule.models.pocket_tts import Backbone, Generator, VoiceEncoder

ROW = -1
"""As a token, it says that the embedding is given beside it."""
VOICE_FRAMES = 4
"""Those that one run of the voice encoder takes."""


class StreamStep(PagedStep):
    """What a convolution needs of the past is a recurrent state of the cache."""

    def __init__(self, tokens: int, layout: CacheLayout) -> None:
        # A fixed length serves wherever a run-time one does, and it can also be strided over.
        super().__init__(cast(Dim, tokens), Dim("sequences", 1), layout)
        self._slots = Dim(layout.space + STATES.name, STATES.limit)
        self._source, self._target = (ir.input(name, [1], I32) for name in ("sources", "targets"))
        self._begun = ir.narrow(self.positions, start=0, stop=1)
        self._places = 0

    def with_past(self, x: Tensor, rows: int, *, repeat: bool = False) -> Tensor:
        self._places += 1
        size, length = rows * x.width, x.type.bounds[0]
        pool = ir.state(f"{self._slots.name}_{self._places}", [self._slots, size])
        kept = ir.gather(pool, self._source).reshape(rows, x.width)
        first = ir.narrow(x, start=0, stop=1, axis=0) if repeat else ir.constant(np.zeros(1))
        whole = ir.concat(ir.where(self._begun, kept, first), x, axis=0)
        last = ir.narrow(whole, start=length, stop=length + rows, axis=0)
        self.updates.append(ir.scatter(pool, self._target, last.reshape(1, size)))
        return whole


def prompt_graph(backbone: Backbone, layout: CacheLayout) -> Graph:
    """It only fills the cache."""
    tokens = Dim("tokens", layout.chunk)
    step = PagedStep(tokens, Dim("sequences", 1), layout)
    backbone.hidden(
        _embedded(backbone, step, ir.input("given", [tokens, backbone.cfg.width])), step
    )
    return Graph({}, step.updates)


def recall_graph(backbone: Backbone, layout: CacheLayout) -> Graph:
    """It fills the cache with keys and values that are given, for each layer in turn."""
    cfg, tokens = backbone.cfg, Dim("tokens", layout.chunk)
    step = PagedStep(tokens, Dim("sequences", 1), layout)
    given = ir.input("given", [tokens, 2 * cfg.layers, cfg.width])
    for layer in range(cfg.layers):
        k, v = (
            ir.narrow(given, start=at, stop=at + 1, axis=1).reshape(tokens, cfg.heads, cfg.head_dim)
            for at in (2 * layer, 2 * layer + 1)
        )
        step.attend(layer, k, k, v, scale=1)  # Nothing reads its result, so only the writes run.
    return Graph({}, step.updates)


def frame_graph(backbone: Backbone, generator: Generator, layout: CacheLayout) -> Graph:
    """From the last latent, or from the token that starts the speech, to the next latent."""
    tokens = Dim("tokens", 1)
    step = PagedStep(tokens, Dim("sequences", 1), layout)
    last, noise = (ir.input(name, [tokens, generator.latent]) for name in ("last", "noise"))
    hidden = backbone.hidden(_embedded(backbone, step, generator.embed(last)), step)
    results = {"latent": generator.sample(hidden, noise), "end": generator.end_score(hidden)}
    return Graph(results, step.updates)


def sound_graph(generator: Generator, layout: CacheLayout) -> Graph:
    step = StreamStep(TOKENS, layout)
    samples = generator.decode(ir.input("latent", [1, generator.latent]), step)
    return Graph({"samples": samples}, step.updates)


def voice_graph(encoder: VoiceEncoder, layout: CacheLayout) -> Graph:
    step = StreamStep(VOICE_FRAMES * TOKENS, layout)
    rows = encoder.encode(ir.input("samples", [VOICE_FRAMES * FRAME, 1]), step)
    return Graph({"encoded": rows}, step.updates)


def _embedded(backbone: Backbone, step: PagedStep, given: Tensor) -> Tensor:
    tokens, zero = step.tokens, ir.constant(0)
    is_given = ir.less(tokens, zero).reshape(tokens.shape[0], 1)
    return ir.where(is_given, given, backbone.embed(ir.maximum(tokens, zero)))
