"""Qwen3's mixtures of experts.

With random weights, attention gives all tokens much the same mean, which grows with depth until
they all choose the same experts. So embeddings are large here and attention is weak, and the load
stays as even as training makes it.
"""

from __future__ import annotations

from dataclasses import dataclass

from .decoder import Decoder, Parts, Settings, matrix, vector

_HEAD_DIM = 128


@dataclass(frozen=True)
class Qwen3Moe(Decoder):
    """`hidden` is one expert's width."""

    architecture = "qwen3moe"

    experts: int
    used: int

    def settings(self) -> Settings:
        return {
            **self._settings(eps=1e-6, rope_base=1e6),
            "attention.key_length": _HEAD_DIM,
            "attention.value_length": _HEAD_DIM,
            "feed_forward_length": self.used * self.hidden,
            "expert_feed_forward_length": self.hidden,
            "expert_count": self.experts,
            "expert_used_count": self.used,
        }

    def parts(self) -> Parts:
        block = {
            "attn_norm.weight": vector(self.width),
            **self._attention(_HEAD_DIM),
            "attn_output.weight": matrix(self.width, self.heads * _HEAD_DIM, gain=0.2),
            "attn_q_norm.weight": vector(_HEAD_DIM),
            "attn_k_norm.weight": vector(_HEAD_DIM),
            "ffn_norm.weight": vector(self.width),
            "ffn_gate_inp.weight": matrix(self.experts, self.width),
            "ffn_gate_exps.weight": matrix(self.experts, self.hidden, self.width),
            "ffn_up_exps.weight": matrix(self.experts, self.hidden, self.width),
            "ffn_down_exps.weight": matrix(self.experts, self.width, self.hidden),
        }
        embeddings = matrix(self.vocabulary, self.width, gain=self.width**0.5)
        return self._stack(lambda _: block) | {"token_embd.weight": embeddings}
