"""Qwen2 and Qwen2.5: Llama's block, with biased projections and rope on a head's two halves."""

from __future__ import annotations

from ferrule.models.llama import block
from ferrule.nn import Network, Settings, Weights
from ferrule.nn.decoder import Config, Stack


def qwen2(settings: Settings, w: Weights) -> Network:
    return Stack(settings, w, Config.read(settings), block, adjacent=False)


ARCHITECTURES = {"qwen2": qwen2}
