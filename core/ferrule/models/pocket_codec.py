"""pocket-tts's Mimi codec: between sound and one continuous latent for each frame of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ferrule import ir, nn
from ferrule.errors import ModelError
from ferrule.ir import Tensor
from ferrule.nn import Rope, Settings, Weights
from ferrule.nn.streaming import Stream, convolve, convolve_transposed, spread
from ferrule.nn.vision import mlp

SAMPLE_RATE = 24_000
RATIOS = 6, 5, 4
"""The decoder's strides. The encoder has them in reverse."""
TOKENS = 16
"""The transformers' tokens in a frame."""
FRAME = TOKENS * math.prod(RATIOS)
"""The samples in a frame."""
WINDOW = 250


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    heads: int
    eps: float
    rope: Rope

    @classmethod
    def read(cls, settings: Settings, w: Weights) -> Config:
        width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
        if width % heads:
            raise ModelError(f"its codec's {heads} heads do not divide its width of {width}")
        rope = Rope.load(settings, w, width // heads, adjacent=True)
        eps = settings.number("attention.layer_norm_epsilon")
        return cls(settings.count("block_count"), width, heads, eps, rope)


def transformer(x: Tensor, blocks: Weights, cfg: Config, stream: Stream) -> Tensor:
    rotate, head_dim = cfg.rope.at(stream), cfg.width // cfg.heads
    for layer in range(cfg.layers):
        w = blocks[layer]
        normed = nn.layer_norm(x, w.ln1, cfg.eps)
        q, k, v = (nn.heads(normed, p, cfg.heads, head_dim) for p in (w.attn_q, w.attn_k, w.attn_v))
        mixed = stream.attend(layer, rotate(q), rotate(k), v, scale=head_dim**-0.5, window=WINDOW)
        x = x + nn.linear(mixed.reshape(*x.shape), w.attn_out, cfg.width) * w.ls1.weight(cfg.width)
        fed = mlp(nn.layer_norm(x, w.ln2, cfg.eps), w.ffn_up, w.ffn_down, "gelu_tanh")
        x = x + fed * w.ls2.weight(cfg.width)
    return x


def elu(x: Tensor) -> Tensor:
    return ir.where(ir.less(x, ir.constant(0.0)), ir.exp(x) - 1, x)


def residual_unit(x: Tensor, w: Weights, stream: Stream) -> Tensor:
    narrow = convolve(elu(x), w.res_conv1, stream)
    return x + convolve(elu(narrow), w.res_conv2, stream, x.width)


def encode(samples: Tensor, w: Weights, cfg: Config, stream: Stream) -> Tensor:
    """[frames * FRAME, 1] to [frames, latent]."""
    x = convolve(samples, w.seanet.conv_in, stream)
    for stage, stride in enumerate(reversed(RATIOS)):
        x = residual_unit(x, w.seanet.blk[stage], stream)
        x = convolve(elu(x), w.seanet.blk[stage].scale_conv, stream, stride=stride)
    x = transformer(convolve(elu(x), w.seanet.conv_out, stream, cfg.width), w.blk, cfg, stream)
    return convolve(x, w.downsample.conv, stream, stride=TOKENS, repeat=True)


def decode(latents: Tensor, w: Weights, cfg: Config, stream: Stream) -> Tensor:
    """[frames, latent] to [frames * FRAME, 1]."""
    x = spread(nn.linear(latents, w.quant_out, cfg.width), w.upsample, stream, stride=TOKENS)
    x = convolve(transformer(x, w.tfm.blk, cfg, stream), w.seanet.conv_in, stream)
    for stage, stride in enumerate(RATIOS):
        x = convolve_transposed(elu(x), w.seanet.blk[stage].scale_conv, stream, stride=stride)
        x = residual_unit(x, w.seanet.blk[stage], stream)
    return convolve(elu(x), w.seanet.conv_out, stream, 1)
