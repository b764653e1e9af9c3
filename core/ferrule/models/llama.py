"""Llama, and the models that share its layout: Mistral, SmolLM, TinyLlama and others."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Rotation, Settings, Step, Weights


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    eps: float

    @classmethod
    def read(cls, settings: Settings) -> Config:
        if experts := settings.count("expert_count", 0, least=0):
            raise ModelError(f"it has {experts} experts, and Ferrule runs only dense Llama models")
        heads = settings.count("attention.head_count")
        head_dim = settings.count(
            "attention.key_length", settings.count("embedding_length") // heads
        )
        return cls(
            layers=settings.count("block_count"),
            heads=heads,
            kv_heads=settings.count("attention.head_count_kv", heads),
            head_dim=head_dim,
            value_dim=settings.count("attention.value_length", head_dim),
            eps=settings.number("attention.layer_norm_rms_epsilon"),
        )


def attention(
    x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int
) -> Tensor:
    q = nn.heads(x, w.attn_q, cfg.heads, cfg.head_dim)
    k = nn.heads(x, w.attn_k, cfg.kv_heads, cfg.head_dim)
    v = nn.heads(x, w.attn_v, cfg.kv_heads, cfg.value_dim)
    mixed = step.attend(layer, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5)
    return nn.linear(mixed.reshape(x.shape[0], cfg.heads * cfg.value_dim), w.attn_output, x.width)


def block(x: Tensor, w: Weights, cfg: Config, step: Step, rotate: Rotation, layer: int) -> Tensor:
    x = x + attention(nn.rms_norm(x, w.attn_norm, cfg.eps), w, cfg, step, rotate, layer)
    return x + nn.swiglu(nn.rms_norm(x, w.ffn_norm, cfg.eps), w.ffn_gate, w.ffn_up, w.ffn_down)


class Llama:
    def __init__(self, settings: Settings, w: Weights) -> None:
        self.w = w
        self.cfg = Config.read(settings)
        self.rope = nn.Rope.load(settings, w, self.cfg.head_dim, adjacent=True)
        self.context = settings.count("context_length")
        self.embeddings = w.token_embd.weight(None, settings.count("embedding_length"))
        self.vocabulary = self.embeddings.type.bounds[0]

    def embed(self, tokens: Tensor) -> Tensor:
        return ir.gather(self.embeddings, tokens)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        rotate = self.rope.at(step.positions)
        for layer in range(self.cfg.layers):
            x = block(x, self.w.blk[layer], self.cfg, step, rotate, layer)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        x = nn.rms_norm(hidden, self.w.output_norm, self.cfg.eps)
        return nn.linear(x, self.w.output or self.w.token_embd, self.vocabulary)
