"""DeepSeek-OCR's text model: DeepSeek-V2's experts, with plain attention in place of MLA."""

from __future__ import annotations

from dataclasses import replace

from ferrule import nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Experts, Network, Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, Stack, add_shared_and_routed, join, project


def block(x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int) -> Tensor:
    q, k, v = project(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg)
    x = x + join(step.attend(layer, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5), w, cfg)
    return add_shared_and_routed(x, w, cfg)


def deepseek_ocr(settings: Settings, w: Weights) -> Network:
    if window := settings.count("attention.sliding_window", 0, least=0):
        raise ModelError(f"it has a sliding window of {window}, and DeepSeek-OCR has none")
    cfg = replace(Config.read(settings), experts=Experts.read(settings, normalize=False))
    # Rope turns the whole head. A file has MLA's count here, which is 0.
    whole = {f"{settings.architecture}.rope.dimension_count": cfg.head_dim}
    settings = replace(settings, metadata={**settings.metadata, **whole})
    return Stack(settings, w, cfg, block, adjacent=False)


ARCHITECTURES = {"deepseek2-ocr": deepseek_ocr}
