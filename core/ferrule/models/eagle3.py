"""EAGLE3: one Llama block that reads a token's embedding beside the state of the token before.

The first state is a mix of three of the target's layers. After that, it is the block's own output.
"""

from __future__ import annotations

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.models.head import SeparateHead
from ferrule.nn import Settings, Step, Weights
from ferrule.nn.decoder import Decoder, join, project


class Eagle3(SeparateHead):
    def __init__(self, settings: Settings, w: Weights, target: Decoder) -> None:
        super().__init__(settings, w, target)
        if (self.cfg.layers, len(self.target_layers)) != (1, 3):
            raise ModelError(
                f"its block_count is {self.cfg.layers} and it has {len(self.target_layers)} "
                "target_layers, where EAGLE3 has 1 and 3"
            )
        self.norm_before_fc = settings.flag("norm_before_fc", False)
        self.norm_before_residual = settings.flag("norm_before_residual", False)
        self.rope = nn.Rope.load(settings, w, self.cfg.head_dim, adjacent=True)

    def start(self, features: Tensor) -> Tensor:
        if self.norm_before_fc:
            features = nn.rms_norm(features, self.w.enc.output_norm, self.cfg.eps)
        return nn.linear(features, self.w.fc, self.cfg.width)

    def advance(self, state: Tensor, step: Step) -> Tensor:
        w, cfg, rotate = self.w.blk[0], self.cfg, self.rope.at(step)
        token = nn.rms_norm(self.embed(step.tokens), w.attn_norm, cfg.eps)
        normed = nn.rms_norm(state, w.attn_norm_2, cfg.eps)
        q, k, v = project(ir.concat(token, normed), w, cfg)
        mixed = step.attend(0, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5)
        x = (normed if self.norm_before_residual else state) + join(mixed, w, cfg)
        return x + nn.feed_forward(nn.rms_norm(x, w.ffn_norm, cfg.eps), w)

    def logits(self, state: Tensor) -> Tensor:
        return self.score(nn.rms_norm(state, self.w.output_norm, self.cfg.eps))
