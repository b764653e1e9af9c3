"""What the networks share that draft from a target's hidden states: their ties to that target."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Array, Tensor
from ferrule.nn import Settings, Weights
from ferrule.nn.decoder import Config, Decoder


class Head:
    """It reads features of each token from the target, and may borrow the target's two ends."""

    def __init__(
        self, target: Decoder, cfg: Config, table: Weights, output: Weights, ids: Array | None
    ) -> None:
        """`table` and `output` are where its own embeddings and output matrix would be."""
        if cfg.width != target.cfg.width and not (table and output):
            raise ModelError(
                f"it is {cfg.width} wide, and borrows the embeddings or the output matrix of a "
                f"target that is {target.cfg.width} wide"
            )
        if ids is not None:
            output.require("weight")
        self.target, self.cfg = target, cfg
        self.ids = ids
        """The target's token for each of its logits, if it scores only some."""
        self.vocabulary = target.vocabulary if ids is None else len(ids)
        self._output = output or target.w.output or target.w.token_embd
        self._embeddings = table.weight(None, cfg.width) if table else target.embeddings
        if (rows := self._embeddings.type.bounds[0]) != target.vocabulary:
            raise ModelError(f"it embeds {rows:,} tokens, and the target {target.vocabulary:,}")

    @property
    def feature_width(self) -> int:
        return self.target.cfg.width

    def features(self, inputs: Mapping[int, Tensor], hidden: Tensor) -> Tensor:
        """What it reads of the target, given each layer's input and the last one's output."""
        return self.target.features(hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        """Without any gain that the target applies."""
        return ir.gather(self._embeddings, tokens)

    def score(self, normed: Tensor) -> Tensor:
        return nn.linear(normed, self._output, self.vocabulary)


class SeparateHead(Head):
    """One with a file of its own. Its features are the inputs of some layers, side by side."""

    def __init__(self, settings: Settings, w: Weights, target: Decoder) -> None:
        cfg = Config.read(settings)
        if (width := settings.count("target_hidden_size", cfg.width)) != target.cfg.width:
            raise ModelError(
                f"it reads a target that is {width} wide, and this one is {target.cfg.width}"
            )
        super().__init__(target, cfg, w.token_embd, w.output, _target_ids(w, target))
        self.w = w
        self.target_layers = settings.counts("target_layers", 1)
        if (last := max(self.target_layers)) > target.cfg.layers:
            raise ModelError(
                f"it reads the input of layer {last}, and the target has {target.cfg.layers} layers"
            )

    @property
    def feature_width(self) -> int:
        return len(self.target_layers) * self.target.cfg.width

    def features(self, inputs: Mapping[int, Tensor], hidden: Tensor) -> Tensor:
        known = {**inputs, self.target.cfg.layers: hidden}
        if hidden_from_it := [layer for layer in self.target_layers if layer not in known]:
            raise ModelError(
                f"it reads the input of layer {hidden_from_it[0]}, which the target's "
                "architecture does not give to Step.expose"
            )
        return ir.concat(*(known[layer] for layer in self.target_layers))


def _target_ids(w: Weights, target: Decoder) -> Array | None:
    if not w.has("d2t"):
        return None
    ids = w.integers("d2t")
    if ids.min() < 0 or ids.max() >= target.vocabulary or len(np.unique(ids)) < len(ids):
        raise ModelError(
            f"its tensor d2t must list distinct tokens of the target's {target.vocabulary:,}"
        )
    return ids
