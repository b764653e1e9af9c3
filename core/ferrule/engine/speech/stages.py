"""Runs the graphs of speech over their caches. Its owner holds the scheduler's guard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ferrule import ir
from ferrule.engine.cache import PAGE_SIZE, CacheLayout
from ferrule.engine.paged import Chunk, PagedCache, Tokens
from ferrule.engine.speech import graphs
from ferrule.engine.speech.parts import CONTEXT, Parts
from ferrule.ir import Array, DType, Graph
from ferrule.models.pocket_codec import TOKENS
from ferrule.scheduler import Scheduler

DECODER, ENCODER = "decoder_", "encoder_"
"""They start the names of the codec's pools."""
_PROMPT_CHUNK = 128


class Stages:
    """All the plans are made here, and no length makes another."""

    def __init__(self, parts: Parts, scheduler: Scheduler, kv_type: DType) -> None:
        layout = CacheLayout(kv_type, CONTEXT, chunk=_PROMPT_CHUNK)
        # The codec's windows are small, so there is nothing to gain by quantizing them.
        codec = CacheLayout(ir.F16 if kv_type.quantized else kv_type, CONTEXT * TOKENS)
        self.backbone = PagedCache(scheduler, layout)
        self.decoder = PagedCache(scheduler, replace(codec, chunk=TOKENS, space=DECODER))
        voiced = replace(codec, chunk=graphs.VOICE_FRAMES * TOKENS, space=ENCODER)
        self.encoder = PagedCache(scheduler, voiced)
        self._width = parts.backbone.cfg.width
        self._plans: dict[str, tuple[PagedCache, Callable[[CacheLayout], Graph]]] = {
            "frame": (self.backbone, partial(graphs.frame_graph, parts.backbone, parts.generator)),
            "prompt": (self.backbone, partial(graphs.prompt_graph, parts.backbone)),
            "sound": (self.decoder, partial(graphs.sound_graph, parts.generator)),
        }
        if parts.recalls:
            self._plans["recall"] = self.backbone, partial(graphs.recall_graph, parts.backbone)
        if parts.encoder:
            self._plans["voice"] = self.encoder, partial(graphs.voice_graph, parts.encoder)
        for name, (cache, build) in self._plans.items():
            cache.plan(name, partial(build, cache.layout))

    def prompt(self, sequence: Tokens, ids: Sequence[int], rows: Array | None = None) -> None:
        """`rows` has an embedding for each id, which counts where that is `graphs.ROW`. With a
        third axis, it has each one's keys and values instead."""
        rows = np.zeros((len(ids), self._width), np.float32) if rows is None else rows
        for start in range(0, len(ids), _PROMPT_CHUNK):
            part = slice(start, start + _PROMPT_CHUNK)
            self._run(
                "prompt" if rows.ndim == 2 else "recall", sequence, ids[part], given=rows[part]
            )

    def frame(self, sequence: Tokens, token: int, last: Array, noise: Array) -> tuple[Array, float]:
        """The next latent, and the score for the speech having ended."""
        results = self._run("frame", sequence, [token], last=last, noise=noise)
        return results["latent"], results["end"].item()

    def sound(self, sequence: Tokens, latent: Array) -> Array:
        return self._run("sound", sequence, [0] * TOKENS, latent=latent)["samples"].ravel()

    def voice(self, sequence: Tokens, samples: Array) -> Array:
        tokens = [0] * self.encoder.layout.chunk
        return self._run("voice", sequence, tokens, samples=samples)["encoded"]

    def fork(self, source: Tokens, sequence: Tokens) -> None:
        """Starts `sequence` on the whole pages of `source`, which neither will write again."""
        count = source.cached // PAGE_SIZE
        for pages, own in source.pages.items():
            pages.share(own[:count])
            sequence.pages[pages] = own[:count]
        sequence.cached = count * PAGE_SIZE

    def close(self) -> None:
        self._plans.clear()  # Their weights keep the files mapped.
        self.backbone.scheduler.close()

    def _run(
        self, name: str, sequence: Tokens, tokens: Sequence[int], **inputs: Array
    ) -> dict[str, Array]:
        cache, build = self._plans[name]
        plan = cache.plan(name, lambda: build(cache.layout))
        return cache.run(plan, [Chunk(sequence, len(tokens), 0, tokens)], inputs)
