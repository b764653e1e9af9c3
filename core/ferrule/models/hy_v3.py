"""Hy3: Qwen3's attention, then sigmoid-routed experts beside one that every token shares.

A bias sways which experts are chosen, but not their weights. The first blocks are dense.
"""

from __future__ import annotations

from dataclasses import replace

from ferrule import nn
from ferrule.ir import Tensor
from ferrule.models.qwen3 import attention
from ferrule.nn import Experts, Network, Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Stack, add_shared_and_routed


def block(x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int) -> Tensor:
    x = x + attention(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg, step, rotate, layer)
    return add_shared_and_routed(x, w, cfg)


def hy_v3(settings: Settings, w: Weights) -> Network:
    experts = Experts.read(settings, scoring="sigmoid", normalize=False)
    cfg = replace(Config.read(settings), experts=experts)
    return Stack(settings, w, cfg, block, adjacent=False)


ARCHITECTURES = {"hy_v3": hy_v3}
