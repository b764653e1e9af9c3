"""Qwen3, dense or with experts. It norms each head of its queries and keys before rope."""

from __future__ import annotations

from ferrule import nn
from ferrule.ir import Tensor
from ferrule.nn import Network, Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Stack, feed, join, project


def attention(
    x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int
) -> Tensor:
    q, k, v = project(x, w, cfg)
    q, k = nn.rms_norm(q, w.attn_q_norm, cfg.eps), nn.rms_norm(k, w.attn_k_norm, cfg.eps)
    return join(step.attend(layer, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5), w, cfg)


def block(x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int) -> Tensor:
    x = x + attention(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg, step, rotate, layer)
    return x + feed(nn.rms_norm(x, w.ffn_norm, cfg.eps), w, cfg)


def qwen3(settings: Settings, w: Weights) -> Network:
    return Stack(settings, w, Config.read(settings), block, adjacent=False)


ARCHITECTURES = {"qwen3": qwen3, "qwen3moe": qwen3}
