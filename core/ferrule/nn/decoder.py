"""What the decoders share: their settings, and the stack of blocks from tokens to logits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn.experts import Experts
from ferrule.nn.layers import feed_forward, gated, heads, linear, rms_norm, softcap
from ferrule.nn.parameters import Settings, Weights
from ferrule.nn.rotary import Rope, Rotation
from ferrule.nn.step import Step


@dataclass(frozen=True)
class Config:
    layers: int
    """Without those at the end that only draft further tokens."""
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    eps: float
    experts: Experts | None

    @classmethod
    def read(cls, settings: Settings, eps: str = "attention.layer_norm_rms_epsilon") -> Config:
        width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        head_dim = settings.count("attention.key_length", width // heads)
        blocks = settings.count("block_count")
        if (drafting := settings.count("nextn_predict_layers", 0, least=0)) >= blocks:
            raise ModelError(f"its nextn_predict_layers is {drafting}, of only {blocks} blocks")
        return cls(
            layers=blocks - drafting,
            width=width,
            heads=heads,
            kv_heads=settings.count("attention.head_count_kv", heads),
            head_dim=head_dim,
            value_dim=settings.count("attention.value_length", head_dim),
            eps=settings.number(eps),
            experts=Experts.read(settings),
        )


def projections(w: Weights, cfg: Config, queries: int = 1) -> tuple[Weights, ...]:
    """Those of Q, K and V, which a file may have as one. A head has `queries` of its own."""
    if not w.attn_qkv:
        return w.attn_q, w.attn_k, w.attn_v
    keys, values = cfg.kv_heads * cfg.head_dim, cfg.kv_heads * cfg.value_dim
    return w.attn_qkv.split(queries * cfg.heads * cfg.head_dim, keys, values)


def project(x: Tensor, w: Weights, cfg: Config, queries: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values."""
    to_q, to_k, to_v = projections(w, cfg, queries)
    return (
        heads(x, to_q, cfg.heads, queries * cfg.head_dim),
        heads(x, to_k, cfg.kv_heads, cfg.head_dim),
        heads(x, to_v, cfg.kv_heads, cfg.value_dim),
    )


def join(mixed: Tensor, w: Weights, cfg: Config) -> Tensor:
    """From attention's heads back to the model's width."""
    side_by_side = mixed.reshape(mixed.shape[0], cfg.heads * cfg.value_dim)
    return linear(side_by_side, w.attn_output, cfg.width)


def experts_of(w: Weights, cfg: Config) -> Experts | None:
    """None for a dense block, which a model with experts may have too."""
    return None if (w.ffn_gate or w.ffn_up) and not w.ffn_gate_inp else cfg.experts


def feed(x: Tensor, w: Weights, cfg: Config) -> Tensor:
    """The block's experts, or else its feed-forward layer."""
    return (experts_of(w, cfg) or feed_forward)(x, w)


def add_shared_and_routed(x: Tensor, w: Weights, cfg: Config) -> Tensor:
    """A block's second half, where every token also goes through a shared expert."""
    normed = rms_norm(x, w.ffn_norm, cfg.eps)
    if not (experts := experts_of(w, cfg)):
        return x + feed_forward(normed, w)
    shared = gated(normed, w.ffn_gate_shexp, w.ffn_up_shexp)
    return x + linear(shared, w.ffn_down_shexp, cfg.width) + experts(normed, w)


class Decoder:
    """The two ends of a network. A subclass adds `hidden`."""

    def __init__(self, settings: Settings, w: Weights, cfg: Config, gain: float = 1) -> None:
        """Embeddings are multiplied by `gain`."""
        self.w, self.cfg, self.gain = w, cfg, gain
        self.context = settings.count("context_length")
        self.softcap = settings.number("final_logit_softcapping", 0)
        self.embeddings = w.token_embd.weight(None, cfg.width)
        self.vocabulary = self.embeddings.type.bounds[0]
        w.blk.ignore_blocks(range(cfg.layers, settings.count("block_count")))

    def embed(self, tokens: Tensor) -> Tensor:
        x = ir.gather(self.embeddings, tokens)
        return x if self.gain == 1 else x * self.gain

    def features(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.w.output_norm, self.cfg.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """A model with no output matrix uses its embeddings."""
        w = self.w.output.like(self.w.token_embd) or self.w.token_embd
        logits = linear(self.features(hidden), w, self.vocabulary)
        return softcap(logits, self.softcap) if self.softcap else logits


Block = Callable[[Tensor, Weights, Config, Step, Rotation, int], Tensor]


class Stack(Decoder):
    """One kind of block throughout. `adjacent` says which values of a head its rope pairs."""

    def __init__(
        self, settings: Settings, w: Weights, cfg: Config, block: Block, *, adjacent: bool
    ) -> None:
        super().__init__(settings, w, cfg)
        self.block = block
        self.rope = Rope.load(settings, w, cfg.head_dim, adjacent=adjacent)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        rotate = self.rope.at(step)
        for layer in range(self.cfg.layers):
            step.expose(layer, x)
            x = self.block(x, self.w.blk[layer], self.cfg, step, rotate, layer)
        return x

    def extra_block(self, x: Tensor, w: Weights, step: Step) -> Tensor:
        """That of an MTP head."""
        return self.block(x, w, self.cfg, step, self.rope.at(step), self.cfg.layers)
