"""Drafts a whole block in one pass with a DFlash or DFlash2 head.

Its cache holds what the target's features give for each final token. A block's own keys and values
go after those, and are not kept.
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.engine.drafting.drafter import Ask
from ferrule.engine.drafting.head_step import HeadStep, neighbours
from ferrule.engine.drafting.selector import rescored
from ferrule.engine.drafting.tapped import STORE, Tapped
from ferrule.engine.graphs import wanted_rows
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Chunk
from ferrule.engine.runner import MAX_OUTPUTS
from ferrule.engine.selection import CANDIDATES
from ferrule.ir import Tensor
from ferrule.models.dflash import DFlash
from ferrule.models.dflash2 import DFlash2
from ferrule.plugin import FEW_TOKENS
from ferrule.weights import Checkpoint

_BLOCK = "block"


class BlockAtOnce(Tapped[DFlash]):
    widest = MAX_OUTPUTS

    def __init__(self, options: LoadOptions, checkpoint: Checkpoint, head: DFlash) -> None:
        super().__init__(options, checkpoint, head, FEW_TOKENS - 1, head.block_size - 1)

    def passes(self, tokens: int, rows: int) -> Sequence[str]:
        return (_BLOCK,)

    def trace(self, kind: str, step: HeadStep, rows: int) -> dict[str, Tensor]:
        head = self.head
        if kind == STORE:
            head.inject(step.given("features", head.feature_width), step)
            return {}
        normed = head.normed(wanted_rows(head.hidden(step), rows))
        gates = {"gates": head.gate(normed)} if isinstance(head, DFlash2) else {}
        return {"logits": head.score(normed), **gates}

    def draft(self, asks: Sequence[Ask]) -> None:
        cache = self.cache
        assert cache
        head, row = self.head, 0
        self.settle([(ask.track, len(ask.track.sequence.ids) - 1, ()) for ask in asks])
        chunks = [self._block(ask) for ask in asks]
        if isinstance(head, DFlash2):
            outputs = self.run(_BLOCK, chunks, neighbours(chunks), head.top_k <= CANDIDATES)
        else:
            outputs = self.run(_BLOCK, chunks, {}, all(ask.greedy for ask in asks))
        for ask in asks:
            sequence = ask.track.sequence
            cache.rewind(sequence, len(sequence.ids) - 1)
            for at in range(row, row + ask.length):
                logits, ids = self.scores(outputs, at)
                if isinstance(head, DFlash2):
                    before = (ask.tokens or sequence.ids)[-1]
                    logits, ids = rescored(head, before, outputs["gates"][at], logits, ids)
                if not ask.extend(logits, ids):
                    break
            row += ask.length

    def _block(self, ask: Ask) -> Chunk:
        sequence = ask.track.sequence
        tokens = sequence.ids[-1:] + [self.head.mask] * ask.length
        return Chunk(sequence, len(tokens), ask.length, tokens, whole=not self.head.causal)
