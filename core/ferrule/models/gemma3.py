"""Gemma 3's text model. Most of its layers see only a sliding window, with a rope of their own.

A GGUF's norm weights already hold the 1 that Gemma adds to them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ferrule import nn
from ferrule.ir import Tensor
from ferrule.nn import Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Decoder, join, project

_LAYERS_OF_27B = 62


@dataclass(frozen=True)
class View:
    """How a layer sees the past."""

    rotate: Rotation
    scale: float
    window: int


def block(x: Tensor, w: Weights, cfg: Config, step: Step, view: View, layer: int) -> Tensor:
    q, k, v = project(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg)
    q = view.rotate(nn.rms_norm(q, w.attn_q_norm, cfg.eps))
    k = view.rotate(nn.rms_norm(k, w.attn_k_norm, cfg.eps))
    mixed = step.attend(layer, q, k, v, scale=view.scale, window=view.window)
    x = x + nn.rms_norm(join(mixed, w, cfg), w.post_attention_norm, cfg.eps)
    fed = nn.feed_forward(nn.rms_norm(x, w.ffn_norm, cfg.eps), w, "gelu")
    return x + nn.rms_norm(fed, w.post_ffw_norm, cfg.eps)


class Gemma3(Decoder):
    def __init__(self, settings: Settings, w: Weights) -> None:
        cfg = Config.read(settings)
        super().__init__(settings, w, cfg, gain=math.sqrt(cfg.width))
        self.window = settings.count("attention.sliding_window", 0, least=0)
        self.slides = settings.pattern("attention.sliding_window_pattern", cfg.layers, period=6)
        self.rope = nn.Rope.load(settings, w, cfg.head_dim, adjacent=False)
        self.sliding_rope = nn.Rope.sliding(settings, cfg.head_dim, adjacent=False)
        # Published files do not state the scale, and only the largest model's is unusual.
        divisor = cfg.width // cfg.heads if cfg.layers == _LAYERS_OF_27B else cfg.head_dim
        self.scale = settings.number("attention.scale", 0) or max(divisor, 1) ** -0.5

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        whole = View(self.rope.at(step), self.scale, 0)
        sliding = View(self.sliding_rope.at(step), self.scale, self.window)
        for layer in range(self.cfg.layers):
            step.expose(layer, x)
            view = sliding if self.window and self.slides(layer) else whole
            x = block(x, self.w.blk[layer], self.cfg, step, view, layer)
        return x


ARCHITECTURES = {"gemma3": Gemma3}
