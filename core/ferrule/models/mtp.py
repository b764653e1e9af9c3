"""A multi-token prediction head: one more block of the target's own kind, in the target's file.

From the target's final normed state at one token and the embedding of the next, it predicts the
token after those. Its own normed output then stands in for the target's state.
"""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.models.head import Head
from ferrule.nn import Step, Weights
from ferrule.nn.decoder import Decoder


@runtime_checkable
class Extensible(Protocol):
    def extra_block(self, x: Tensor, w: Weights, step: Step) -> Tensor:
        """A block with full attention that comes after the model's own."""


class Mtp(Head):
    def __init__(self, w: Weights, target: Decoder) -> None:
        """`w` is the first block after the target's layers."""
        if not isinstance(target, Extensible):
            raise ModelError("its architecture has no MTP head")
        self.w, self._block = w, target.extra_block
        super().__init__(target, target.cfg, w.nextn.embed_tokens, w.nextn.shared_head_head, None)

    def start(self, features: Tensor) -> Tensor:
        return features

    def advance(self, state: Tensor, step: Step) -> Tensor:
        w, cfg = self.w.nextn, self.cfg
        token = nn.rms_norm(self.embed(step.tokens), w.enorm, cfg.eps)
        both = ir.concat(token, nn.rms_norm(state, w.hnorm, cfg.eps))
        x = self._block(nn.linear(both, w.eh_proj, cfg.width), self.w, step)
        return nn.rms_norm(x, w.shared_head_norm or self.target.w.output_norm, cfg.eps)

    def logits(self, state: Tensor) -> Tensor:
        return self.score(state)
