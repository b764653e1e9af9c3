"""Gemma 4 as in E2B: an input for each layer, and last layers that share earlier ones' caches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .decoder import Decoder, Parts, Settings, exactly, matrix, vector

_SLIDING_DIM, _GLOBAL_DIM, _INPUT_WIDTH, _PERIOD = 256, 512, 256, 5
_NORMS = "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"


def _slides(layer: int) -> bool:
    return (layer + 1) % _PERIOD != 0


@dataclass(frozen=True)
class Gemma4(Decoder):
    architecture = "gemma4"

    shared: int
    """Layers with no keys or values of their own, and a feed-forward twice as wide. llama.cpp
    needs the layer before them to be global."""
    window: int

    def settings(self) -> Settings:
        return {
            **self._settings(eps=1e-6, rope_base=1e6),
            "feed_forward_length": [self._hidden(layer) for layer in range(self.layers)],
            "embedding_length_per_layer_input": _INPUT_WIDTH,
            "attention.key_length": _GLOBAL_DIM,
            "attention.value_length": _GLOBAL_DIM,
            "attention.key_length_swa": _SLIDING_DIM,
            "attention.value_length_swa": _SLIDING_DIM,
            "attention.sliding_window": self.window,
            "attention.sliding_window_pattern": [_slides(layer) for layer in range(self.layers)],
            "attention.shared_kv_layers": self.shared,
            "rope.dimension_count": _GLOBAL_DIM,
            "rope.dimension_count_swa": _SLIDING_DIM,
            "rope.freq_base_swa": 1e4,
            "final_logit_softcapping": 30.0,
        }

    def parts(self) -> Parts:
        inputs, pairs = self.layers * _INPUT_WIDTH, _GLOBAL_DIM // 2
        return self._stack(self._block) | {
            "rope_freqs.weight": exactly(np.where(np.arange(pairs) < pairs // 4, 1, 1e30)),
            "per_layer_token_embd.weight": matrix(self.vocabulary, inputs, gain=self.layers**0.5),
            "per_layer_model_proj.weight": matrix(inputs, self.width),
            "per_layer_proj_norm.weight": vector(_INPUT_WIDTH),
        }

    def _shares(self, layer: int) -> bool:
        return layer >= self.layers - self.shared

    def _hidden(self, layer: int) -> int:
        return 2 * self.hidden if self._shares(layer) else self.hidden

    def _block(self, layer: int) -> Parts:
        head_dim = _SLIDING_DIM if _slides(layer) else _GLOBAL_DIM
        block = {
            **{f"{name}.weight": vector(self.width) for name in _NORMS},
            **self._attention(head_dim),
            "attn_q_norm.weight": vector(head_dim),
            # Nothing else scales the scores, and large ones would fill softmax with denormals.
            "attn_k_norm.weight": vector(head_dim, gain=head_dim**-0.5),
            **self._feed_forward(self._hidden(layer)),
            "inp_gate.weight": matrix(_INPUT_WIDTH, self.width),
            "proj.weight": matrix(self.width, _INPUT_WIDTH),
            "layer_output_scale.weight": vector(1, gain=0.7),
        }
        if self._shares(layer):
            del block["attn_k.weight"], block["attn_v.weight"], block["attn_k_norm.weight"]
        return block
