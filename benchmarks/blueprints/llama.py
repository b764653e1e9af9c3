"""Llama 3."""

from __future__ import annotations

from dataclasses import dataclass

from .decoder import Decoder, Parts, Settings, vector


@dataclass(frozen=True)
class Llama(Decoder):
    architecture = "llama"

    def settings(self) -> Settings:
        return self._settings(eps=1e-5, rope_base=5e5)

    def parts(self) -> Parts:
        block = {
            "attn_norm.weight": vector(self.width),
            **self._attention(self.width // self.heads),
            "ffn_norm.weight": vector(self.width),
            **self._feed_forward(self.hidden),
        }
        return self._stack(lambda _: block)
