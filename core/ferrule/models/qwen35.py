"""Qwen3.5, dense or with experts. Most layers are gated delta nets; the rest have gated attention.

A GGUF's norm weights already hold the 1 that Qwen adds to them, and `ssm_a` is -exp(A_log).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Decoder, experts_of, join, project

_UNIT_EPS = 1e-6
"""That of the delta net's unit queries and keys, whatever the norms have."""


@dataclass(frozen=True)
class DeltaNet:
    taps: int
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    eps: float

    @classmethod
    def read(cls, settings: Settings, eps: float) -> DeltaNet:
        key_heads, heads = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
        inner = settings.count("ssm.inner_size")
        if heads % key_heads or inner % heads:
            raise ModelError(
                f"its ssm.time_step_rank ({heads}) must be a multiple of its ssm.group_count "
                f"({key_heads}), and divide its ssm.inner_size ({inner})"
            )
        taps, key_dim = settings.count("ssm.conv_kernel", least=2), settings.count("ssm.state_size")
        return cls(taps, key_heads, key_dim, heads, inner // heads, eps)

    def __call__(self, x: Tensor, w: Weights, step: Step, layer: int) -> Tensor:
        keys, inner, heads = self.key_heads * self.key_dim, self.heads * self.value_dim, self.heads
        widths = keys, keys, inner
        if w.attn_qkv_gate:
            *to_qkv, to_gate = w.attn_qkv_gate.split(*widths, inner)
        else:
            to_qkv, to_gate = [*w.attn_qkv.split(*widths)], w.attn_gate
        to_beta, to_alpha = (
            w.ssm_beta_alpha.split(heads, heads) if w.ssm_beta_alpha else (w.ssm_beta, w.ssm_alpha)
        )
        q, k, v = (
            step.convolve(layer, nn.linear(x, to), taps.weight(None, self.taps))
            for to, taps in zip(to_qkv, w.ssm_conv1d.split(*widths), strict=True)
        )
        gate = nn.heads(x, to_gate, heads, self.value_dim)
        qkv = self._for_each_head(q), self._for_each_head(k), v.reshape(*gate.shape)
        alpha, beta = nn.linear(x, to_alpha, heads), nn.linear(x, to_beta, heads)
        decay = w.tensor("ssm_a", heads), w.tensor("ssm_dt.bias", heads)
        mixed = step.delta_net(layer, *qkv, alpha, beta, *decay, eps=_UNIT_EPS)
        gated = ir.glu(gate, nn.rms_norm(mixed, w.ssm_norm, self.eps))
        return nn.linear(gated.reshape(x.shape[0], inner), w.ssm_out, x.width)

    def _for_each_head(self, x: Tensor) -> Tensor:
        """In a GGUF, value head h has key head h mod `key_heads`."""
        x = x.reshape(x.shape[0], self.key_heads, self.key_dim)
        if self.heads == self.key_heads:
            return x
        return ir.gather(x, ir.constant(np.arange(self.heads) % self.key_heads), axis=1)


def attention(
    x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int
) -> Tensor:
    both, k, v = project(x, w, cfg, queries=2)
    q, gate = (ir.narrow(both, start=at, stop=at + cfg.head_dim) for at in (0, cfg.head_dim))
    q, k = nn.rms_norm(q, w.attn_q_norm, cfg.eps), nn.rms_norm(k, w.attn_k_norm, cfg.eps)
    mixed = step.attend(layer, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5)
    return join(ir.glu(gate, mixed, activation="sigmoid"), w, cfg)


def add_feed_forward(x: Tensor, w: Weights, cfg: Config) -> Tensor:
    normed = nn.rms_norm(x, w.post_attention_norm, cfg.eps)
    if not (experts := experts_of(w, cfg)):
        return x + nn.feed_forward(normed, w)
    # The shared expert's gate goes ahead of its last product, so that a group can sum that late.
    score = ir.reduce_sum(normed * w.ffn_gate_inp_shexp.weight(cfg.width))
    shared = nn.gated(normed, w.ffn_gate_shexp, w.ffn_up_shexp) / (1 + ir.exp(-score))
    return x + nn.linear(shared, w.ffn_down_shexp, cfg.width) + experts(normed, w)


class Qwen35(Decoder):
    def __init__(self, settings: Settings, w: Weights) -> None:
        super().__init__(settings, w, cfg := Config.read(settings))
        self.delta_net = DeltaNet.read(settings, cfg.eps)
        period = settings.count("full_attention_interval", 4)
        blocks = settings.count("block_count")
        self.recurs = settings.pattern("attention.recurrent_layers", blocks, period)
        self.rope = nn.Rope.load(settings, w, cfg.head_dim, adjacent=False).interleaved(settings)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        cfg, rotate = self.cfg, self.rope.at(step)
        for layer in range(cfg.layers):
            step.expose(layer, x)
            w = self.w.blk[layer]
            normed = nn.rms_norm(x, w.attn_norm, cfg.eps)
            if self.recurs(layer):
                x = x + self.delta_net(normed, w, step, layer)
            else:
                x = x + attention(normed, w, cfg, step, rotate, layer)
            x = add_feed_forward(x, w, cfg)
        return x

    def extra_block(self, x: Tensor, w: Weights, step: Step) -> Tensor:
        """That of an MTP head, which has attention whatever the pattern says."""
        cfg, normed = self.cfg, nn.rms_norm(x, w.attn_norm, self.cfg.eps)
        x = x + attention(normed, w, cfg, step, self.rope.at(step), cfg.layers)
        return add_feed_forward(x, w, cfg)


ARCHITECTURES = {"qwen35": Qwen35, "qwen35moe": Qwen35}
