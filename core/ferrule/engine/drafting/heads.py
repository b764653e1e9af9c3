"""Drafts token by token with an MTP or EAGLE3 head.

Position p of its cache is for the target's features at p and the token at p + 1. Past the target's
last, the head's own state stands in for the features, and those positions are not kept.
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.engine.drafting.drafter import Ask
from ferrule.engine.drafting.head_step import HeadStep
from ferrule.engine.drafting.tapped import STORE, Tapped
from ferrule.engine.graphs import MAX_ACTIVE, wanted_rows
from ferrule.engine.options import LoadOptions
from ferrule.engine.paged import Chunk
from ferrule.ir import Tensor
from ferrule.models.eagle3 import Eagle3
from ferrule.models.mtp import Mtp
from ferrule.plugin import FEW_TOKENS
from ferrule.weights import Checkpoint

_USUAL = 3
_FIRST, _NEXT = "first", "next"


class TokenByToken(Tapped[Mtp | Eagle3]):
    lookahead = 1
    widest = MAX_ACTIVE

    def __init__(self, options: LoadOptions, checkpoint: Checkpoint, head: Mtp | Eagle3) -> None:
        super().__init__(options, checkpoint, head, _USUAL, None)

    def passes(self, tokens: int, rows: int) -> Sequence[str]:
        return (_FIRST, _NEXT) if tokens == rows else (_FIRST,)

    def trace(self, kind: str, step: HeadStep, rows: int) -> dict[str, Tensor]:
        head = self.head
        if kind == _NEXT:
            state = head.advance(step.given("state", head.cfg.width), step)
        else:
            state = head.advance(head.start(step.given("features", head.feature_width)), step)
        if kind == STORE:
            return {}
        state = wanted_rows(state, rows)
        return {"logits": head.logits(state), "advanced": state}

    def draft(self, asks: Sequence[Ask]) -> None:
        cache = self.cache
        assert cache
        ends = {ask.track: len(ask.track.sequence.ids) - 1 for ask in asks}
        for track, end in ends.items():
            cache.rewind(track.sequence, end - 1)  # A full page may have stored it, with no logits.
        behind = sum(end - track.sequence.cached for track, end in ends.items())
        if behind > min(FEW_TOKENS, cache.layout.chunk):
            self.settle([(track, end - 1, ()) for track, end in ends.items()])
        counts = {track: end - track.sequence.cached for track, end in ends.items()}
        kind, (chunks, given) = _FIRST, self.catching_up(counts, 1)
        while asks:
            outputs = self.run(kind, chunks, given, all(ask.greedy for ask in asks))
            going = [row for row, ask in enumerate(asks) if ask.extend(*self.scores(outputs, row))]
            asks, kind = [asks[row] for row in going], _NEXT
            chunks = [Chunk(ask.track.sequence, 1, 1, ask.tokens[-1:]) for ask in asks]
            given = {"state": outputs["advanced"][going]}
        for track, end in ends.items():
            cache.rewind(track.sequence, end)
