"""Qwen3.5's dense models: three gated delta nets, then a layer of gated attention."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .decoder import Decoder, Parts, Settings, exactly, matrix, vector

_HEAD_DIM, _DELTA_DIM, _TAPS, _PERIOD = 256, 128, 4, 4


@dataclass(frozen=True)
class Qwen35(Decoder):
    architecture = "qwen35"

    delta_heads: int
    """Of keys, and as many of values."""

    def settings(self) -> Settings:
        return {
            **self._settings(eps=1e-6, rope_base=1e7),
            "attention.key_length": _HEAD_DIM,
            "attention.value_length": _HEAD_DIM,
            "rope.dimension_count": _HEAD_DIM // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": _PERIOD,
            "ssm.conv_kernel": _TAPS,
            "ssm.state_size": _DELTA_DIM,
            "ssm.group_count": self.delta_heads,
            "ssm.time_step_rank": self.delta_heads,
            "ssm.inner_size": self.delta_heads * _DELTA_DIM,
        }

    def parts(self) -> Parts:
        return self._stack(self._block)

    def _block(self, layer: int) -> Parts:
        return {
            "attn_norm.weight": vector(self.width),
            **(self._delta_net() if (layer + 1) % _PERIOD else self._gated_attention()),
            "post_attention_norm.weight": vector(self.width),
            **self._feed_forward(self.hidden),
        }

    def _gated_attention(self) -> Parts:
        return self._attention(_HEAD_DIM) | {
            "attn_q.weight": matrix(2 * self.heads * _HEAD_DIM, self.width),
            "attn_q_norm.weight": vector(_HEAD_DIM),
            "attn_k_norm.weight": vector(_HEAD_DIM),
        }

    def _delta_net(self) -> Parts:
        """Heads remember from a few tokens to a few hundred. The fastest one's decay over a chunk
        of 64 tokens is still far from a denormal."""
        heads, inner = self.delta_heads, self.delta_heads * _DELTA_DIM
        steps = np.geomspace(1e-3, 1e-1, heads)
        return {
            # ik_llama.cpp cannot read the newer layout, which joins these in pairs.
            "attn_qkv.weight": matrix(3 * inner, self.width),
            "attn_gate.weight": matrix(inner, self.width),
            "ssm_beta.weight": matrix(heads, self.width),
            "ssm_alpha.weight": matrix(heads, self.width),
            "ssm_conv1d.weight": matrix(3 * inner, _TAPS),
            "ssm_dt.bias": exactly(np.log(np.expm1(steps))),  # The inverse of softplus.
            "ssm_a": vector(heads, gain=-2),
            "ssm_norm.weight": vector(_DELTA_DIM),
            "ssm_out.weight": matrix(self.width, inner),
        }
