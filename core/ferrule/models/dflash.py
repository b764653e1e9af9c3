"""DFlash: a few Qwen3 blocks that fill in a whole block of masked tokens in one pass.

The past never goes through them. Each layer takes its keys and values for the past straight from
one mix of the target's features.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.models.head import SeparateHead
from ferrule.nn import Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Decoder, join

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu", "swigluoai": "clamped"}
_MASK = "tokenizer.ggml.mask_token_id"

Sublayer = Callable[[Tensor], Tensor]


class BlockStep(Step, Protocol):
    def store(self, layer: int, k: Tensor, v: Tensor, window: int) -> None:
        """Keeps keys and values as `attend` does, with no query."""

    def previous(self, x: Tensor) -> Tensor:
        """For each token, the row of the one before it in its block. The first gets zeros."""


class DFlash(SeparateHead):
    def __init__(self, settings: Settings, w: Weights, target: Decoder) -> None:
        super().__init__(settings, w, target)
        cfg, mask = self.cfg, settings.metadata.get(_MASK)
        if type(mask) is not int or not 0 <= mask < target.vocabulary:
            raise ModelError(
                f"its {_MASK} is {mask!r:.60}, and Ferrule needs one of the target's "
                f"{target.vocabulary:,} tokens"
            )
        self.mask = mask
        self.block_size = settings.count("block_size", 16, least=2)
        self.causal = settings.flag("attention.causal", False)
        self.gain = settings.number("embedding_scale", 0)
        self.scale = settings.number("attention.scale", 0) or cfg.head_dim**-0.5
        self.value_scale = settings.number("attention.value_scale", 0)
        self.activation = _ACTIVATIONS[settings.choice("hidden_activation", *_ACTIVATIONS)]
        self.rope = nn.Rope.load(settings, w, cfg.head_dim, adjacent=False)
        self.settings = settings
        self.sliding_window = settings.count("attention.sliding_window", 0, least=0)
        self.slides = settings.pattern("attention.sliding_window_pattern", cfg.layers, period=0)

    def window(self, layer: int) -> int:
        return self.sliding_window if self.slides(layer) else 0

    def turns(self, layer: int) -> bool:
        return self.settings.at(layer).flag("attention.rope_pattern", True)

    def inject(self, features: Tensor, step: BlockStep) -> None:
        w, cfg, rotate = self.w, self.cfg, self.rope.at(step)
        x = nn.rms_norm(nn.linear(features, w.fc, cfg.width), w.enc.output_norm, cfg.eps)
        for layer in range(cfg.layers):
            step.store(layer, *self._keys_and_values(x, rotate, layer), self.window(layer))

    def hidden(self, step: BlockStep) -> Tensor:
        """A block is a sequence's last token, then masks. A mask's row predicts its own token."""
        cfg, rotate, x = self.cfg, self.rope.at(step), self.embed(step.tokens)
        if self.gain:
            x = x * self.gain
        for layer in range(cfg.layers):
            w = self.w.blk[layer]
            attention = partial(self._attention, step=step, rotate=rotate, layer=layer)
            feed = partial(nn.feed_forward, w=w, activation=self.activation)
            for name, sublayer, after in (
                ("attn", attention, w.post_attention_norm),
                ("ffn", feed, w.post_ffw_norm),
            ):
                normed = nn.rms_norm(x, getattr(w, f"{name}_norm"), cfg.eps)
                y = self.around(sublayer, normed, w, name, step)
                x = x + (nn.rms_norm(y, after, cfg.eps) if after else y)
            if w.layer_output_scale:
                x = x * w.layer_output_scale.weight(1)
        return x

    def around(
        self, sublayer: Sublayer, x: Tensor, w: Weights, name: str, step: BlockStep
    ) -> Tensor:
        """DFlash2 adds to what goes in and comes out. `name` begins the sublayer's tensors."""
        return sublayer(x)

    def normed(self, hidden: Tensor) -> Tensor:
        return nn.rms_norm(hidden, self.w.output_norm, self.cfg.eps)

    def _attention(self, x: Tensor, step: Step, rotate: Rotation, layer: int) -> Tensor:
        w, cfg = self.w.blk[layer], self.cfg
        q = nn.rms_norm(nn.heads(x, w.attn_q, cfg.heads, cfg.head_dim), w.attn_q_norm, cfg.eps)
        mixed = step.attend(
            layer,
            rotate(q) if self.turns(layer) else q,
            *self._keys_and_values(x, rotate, layer),
            scale=self.scale,
            window=self.window(layer),
            sinks=w.attn_sinks.weight(cfg.heads) if w.attn_sinks else None,
        )
        y = join(mixed, w, cfg)
        return y * self.value_scale if self.value_scale else y

    def _keys_and_values(self, x: Tensor, rotate: Rotation, layer: int) -> tuple[Tensor, Tensor]:
        w, cfg = self.w.blk[layer], self.cfg
        k = nn.heads(x, w.attn_k, cfg.kv_heads, cfg.head_dim)
        if w.attn_v:
            v = nn.heads(x, w.attn_v, cfg.kv_heads, cfg.value_dim)
        else:  # As in Gemma 4.
            v = ir.rms_norm(k, ir.constant(np.ones(k.width)), eps=cfg.eps)
        k = nn.rms_norm(k, w.attn_k_norm, cfg.eps)
        return rotate(k) if self.turns(layer) else k, v
