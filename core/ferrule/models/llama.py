"""Llama, and the models that share its layout: Mistral, Mixtral, SmolLM, TinyLlama and others."""

from __future__ import annotations

from ferrule import nn
from ferrule.ir import Tensor
from ferrule.nn import Network, Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Stack, feed, join, project


def block(x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int) -> Tensor:
    q, k, v = project(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg)
    x = x + join(step.attend(layer, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5), w, cfg)
    return x + feed(nn.rms_norm(x, w.ffn_norm, cfg.eps), w, cfg)


def llama(settings: Settings, w: Weights) -> Network:
    return Stack(settings, w, Config.read(settings), block, adjacent=True)


ARCHITECTURES = {"llama": llama}
