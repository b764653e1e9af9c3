"""Gemma 4's text models: dense, with experts, and E2B and E4B.

Layers with a sliding window have narrower heads than the rest. The last layers may have no keys or
values of their own, and every layer may get an embedding of the token to itself.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Decoder, join, projections


@dataclass(frozen=True)
class View:
    """How a layer sees the past."""

    rotate: Rotation
    window: int
    source: int
    """The layer whose keys and values it reads."""


def attention(x: Tensor, w: Weights, cfg: Config, step: Step, view: View, layer: int) -> Tensor:
    to_q, to_k, to_v = projections(w, cfg)
    q = nn.heads(x, to_q, cfg.heads, cfg.head_dim)
    q = view.rotate(nn.rms_norm(q, w.attn_q_norm, cfg.eps))
    if view.source != layer:
        for spare in (w.attn_k, w.attn_v, w.attn_k_norm):  # Some files keep them.
            spare.ignore()
        return join(step.recall(view.source, q, scale=1.0), w, cfg)
    k = nn.heads(x, to_k, cfg.kv_heads, cfg.head_dim)
    v = nn.heads(x, to_v, cfg.kv_heads, cfg.value_dim) if to_v or view.window else k
    k = view.rotate(nn.rms_norm(k, w.attn_k_norm, cfg.eps))
    v = ir.rms_norm(v, ir.constant(np.ones(v.width), f"blk.{layer}.attn_v_norm"), eps=cfg.eps)
    return join(step.attend(layer, q, k, v, scale=1.0, window=view.window), w, cfg)


def feed(x: Tensor, w: Weights, cfg: Config) -> Tensor:
    """Experts come beside the dense layer, and their router has a norm of its own."""
    dense = nn.feed_forward(nn.rms_norm(x, w.ffn_norm, cfg.eps), w, "gelu")
    if not (experts := cfg.experts) or not (w.ffn_gate_inp or w.ffn_down_exps):
        return dense
    routed = ir.rms_norm(x, w.tensor("ffn_gate_inp.scale", cfg.width), eps=cfg.eps)
    router = w.tensor("ffn_gate_inp.weight", experts.count, cfg.width)
    logits = ir.matmul(routed, router) * cfg.width**-0.5
    sparse = experts(nn.rms_norm(x, w.pre_ffw_norm_2, cfg.eps), w, "gelu", logits)
    dense = nn.rms_norm(dense, w.post_ffw_norm_1, cfg.eps)
    return dense + nn.rms_norm(sparse, w.post_ffw_norm_2, cfg.eps)


def block(x: Tensor, w: Weights, cfg: Config, step: Step, view: View, layer: int) -> Tensor:
    attended = attention(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg, step, view, layer)
    x = x + nn.rms_norm(attended, w.post_attention_norm, cfg.eps)
    return x + nn.rms_norm(feed(x, w, cfg), w.post_ffw_norm, cfg.eps)


def add_own_input(x: Tensor, inputs: Tensor, w: Weights, cfg: Config, layer: int) -> Tensor:
    own = ir.narrow(inputs, start=layer, stop=layer + 1, axis=1).reshape(x.shape[0], inputs.width)
    gated = ir.glu(nn.linear(x, w.inp_gate, own.width), own, activation="gelu")
    return x + nn.rms_norm(nn.linear(gated, w.proj, cfg.width), w.post_norm, cfg.eps)


class Gemma4(Decoder):
    def __init__(self, settings: Settings, w: Weights) -> None:
        cfg = Config.read(settings.at(0))
        super().__init__(settings, w, cfg, gain=math.sqrt(cfg.width))
        self.settings = settings
        self.window = settings.count("attention.sliding_window")
        self.slides = settings.pattern("attention.sliding_window_pattern", cfg.layers, period=6)
        self.sliding_dim = settings.count("attention.key_length_swa")
        self.sharing = cfg.layers - settings.count("attention.shared_kv_layers", 0, least=0)
        self.input_width = settings.count("embedding_length_per_layer_input", 0, least=0)
        w.rope_freqs.require("weight")  # It is what keeps most of a full layer's pairs still.
        self.rope = nn.Rope.load(settings, w, cfg.head_dim, adjacent=False)
        self.sliding_rope = nn.Rope.sliding(settings, self.sliding_dim, adjacent=False)

    def layer_inputs(self, x: Tensor, tokens: Tensor) -> Tensor:
        """[tokens, layers, input_width]."""
        w, cfg, width = self.w, self.cfg, self.input_width
        projected = nn.heads(x, w.per_layer_model_proj, cfg.layers, width) * cfg.width**-0.5
        table = w.per_layer_token_embd.like(w.token_embd).weight(
            self.vocabulary, cfg.layers * width
        )
        looked_up = ir.gather(table, tokens).reshape(*projected.shape) * math.sqrt(width)
        return (nn.rms_norm(projected, w.per_layer_proj_norm, cfg.eps) + looked_up) / math.sqrt(2)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        inputs = self.layer_inputs(x, step.tokens) if self.input_width else None
        rotations = self.rope.at(step), self.sliding_rope.at(step)
        sources: dict[bool, int] = {}
        for layer in range(self.cfg.layers):
            step.expose(layer, x)
            w, slides = self.w.blk[layer], self.slides(layer)
            cfg = Config.read(self.settings.at(layer))
            if slides:
                cfg = replace(cfg, head_dim=self.sliding_dim, value_dim=self.sliding_dim)
            if layer < self.sharing:
                sources[slides] = layer
            elif slides not in sources:
                raise ModelError(f"its layer {layer} shares a cache, and none of its kind has one")
            view = View(rotations[slides], self.window if slides else 0, sources[slides])
            x = block(x, w, cfg, step, view, layer)
            if inputs is not None:
                x = add_own_input(x, inputs, w, cfg, layer)
            if w.layer_output_scale:
                x = x * w.layer_output_scale.weight(1)
        return x


ARCHITECTURES = {"gemma4": Gemma4}
