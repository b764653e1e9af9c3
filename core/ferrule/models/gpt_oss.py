"""gpt-oss. Each head has a sink, every other layer has a window, and experts clamp their gates."""

from __future__ import annotations

from ferrule import nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Decoder, join, project, projections


def attention(
    x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int, window: int
) -> Tensor:
    q, k, v = project(x, w, cfg)
    sinks, scale = w.attn_sinks.weight(cfg.heads), cfg.head_dim**-0.5
    mixed = step.attend(layer, rotate(q), rotate(k), v, scale=scale, window=window, sinks=sinks)
    return join(mixed, w, cfg)


class GptOss(Decoder):
    def __init__(self, settings: Settings, w: Weights) -> None:
        super().__init__(settings, w, cfg := Config.read(settings))
        if cfg.experts is None:
            raise ModelError(f"its metadata has no {settings.architecture}.expert_count")
        self.experts = cfg.experts
        self.window = settings.count("attention.sliding_window")
        self.slides = settings.pattern("attention.sliding_window_pattern", cfg.layers, period=2)
        # Its YaRN ramp starts and ends between pairs, which older files have no key for.
        self.rope = nn.Rope.load(settings, w, cfg.head_dim, adjacent=False, whole_pairs=False)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        cfg, rotate = self.cfg, self.rope.at(step)
        for layer in range(cfg.layers):
            step.expose(layer, x)
            w, window = self.w.blk[layer], self.window if self.slides(layer) else 0
            stacks = w.ffn_gate_exps, w.ffn_up_exps, w.ffn_down_exps
            for biased in (*projections(w, cfg), w.attn_output, w.ffn_gate_inp, *stacks):
                biased.require("bias")
            normed = nn.rms_norm(x, w.attn_norm, cfg.eps)
            x = x + attention(normed, w, cfg, step, rotate, layer, window)
            x = x + self.experts(nn.rms_norm(x, w.post_attention_norm, cfg.eps), w, "clamped")
        return x


ARCHITECTURES = {"gpt-oss": GptOss}
