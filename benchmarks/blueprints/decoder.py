"""What the architectures have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from ferrule import ir

Settings = Mapping[str, int | float | list[int] | list[bool]]
"""By GGUF key, without the architecture's prefix."""


@dataclass(frozen=True)
class Part:
    """A tensor, in whatever type. A matrix keeps the size of its input and a vector is about 1,
    each times `gain`, unless `values` has what it holds."""

    shape: tuple[int, ...]
    gain: float = 1
    values: ir.Array | None = None


Parts = dict[str, Part]


class Blueprint(Protocol):
    @property
    def architecture(self) -> str: ...

    def settings(self) -> Settings: ...

    def parts(self) -> Parts:
        """By their names in the file, layer after layer."""


def vector(length: int, gain: float = 1) -> Part:
    return Part((length,), gain)


def matrix(*shape: int, gain: float = 1) -> Part:
    return Part(shape, gain)


def exactly(values: ir.Array) -> Part:
    return Part(values.shape, values=values)


@dataclass(frozen=True)
class Decoder:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool
    """Whether the embeddings also give the logits."""

    def _settings(self, eps: float, rope_base: float) -> dict[str, int | float]:
        return {
            "vocab_size": self.vocabulary,
            "context_length": 8192,
            "block_count": self.layers,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": eps,
            "rope.freq_base": rope_base,
        }

    def _stack(self, block: Callable[[int], Parts]) -> Parts:
        table = matrix(self.vocabulary, self.width)
        parts = {"token_embd.weight": table, "output_norm.weight": vector(self.width)}
        if not self.tied:
            parts["output.weight"] = table
        for layer in range(self.layers):
            parts |= {f"blk.{layer}.{name}": part for name, part in block(layer).items()}
        return parts

    def _attention(self, head_dim: int) -> Parts:
        return {
            "attn_q.weight": matrix(self.heads * head_dim, self.width),
            "attn_k.weight": matrix(self.kv_heads * head_dim, self.width),
            "attn_v.weight": matrix(self.kv_heads * head_dim, self.width),
            "attn_output.weight": matrix(self.width, self.heads * head_dim),
        }

    def _feed_forward(self, hidden: int) -> Parts:
        return {
            "ffn_gate.weight": matrix(hidden, self.width),
            "ffn_up.weight": matrix(hidden, self.width),
            "ffn_down.weight": matrix(self.width, hidden),
        }
