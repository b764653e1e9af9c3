"""BERT, the encoder of embedding models. It has learned positions, and norms after each sum."""

from __future__ import annotations

from ferrule import ir, nn
from ferrule.ir import Tensor
from ferrule.nn import Settings, Step, Weights
from ferrule.nn.decoder import Config, join, project


def block(x: Tensor, w: Weights, cfg: Config, step: Step, layer: int) -> Tensor:
    mixed = step.attend(layer, *project(x, w, cfg), scale=cfg.head_dim**-0.5)
    x = nn.layer_norm(x + join(mixed, w, cfg), w.attn_output_norm, cfg.eps)
    wide = nn.linear(x, w.ffn_up)
    fed = nn.linear(ir.glu(wide, wide, activation="normal"), w.ffn_down, cfg.width)
    return nn.layer_norm(x + fed, w.layer_output_norm, cfg.eps)


class Bert:
    def __init__(self, settings: Settings, w: Weights) -> None:
        self.w = w
        self.cfg = cfg = Config.read(settings, eps="attention.layer_norm_epsilon")
        self.embeddings = w.token_embd.weight(None, cfg.width)
        self.vocabulary = self.embeddings.type.bounds[0]
        self.places = w.position_embd.weight(None, cfg.width)
        self.context = min(settings.count("context_length"), self.places.type.bounds[0])

    def embed(self, tokens: Tensor) -> Tensor:
        return ir.gather(self.embeddings, tokens)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        w, cfg = self.w, self.cfg
        x = x + ir.gather(self.places, step.positions)
        if w.token_types:  # A lone text is all of the first type.
            x = x + ir.gather(w.token_types.weight(None, cfg.width), ir.constant([0]))
        x = nn.layer_norm(x, w.token_embd_norm, cfg.eps)
        for layer in range(cfg.layers):
            x = block(x, w.blk[layer], cfg, step, layer)
        return x

    def features(self, hidden: Tensor) -> Tensor:
        return hidden


ARCHITECTURES = {"bert": Bert}
