"""The line between a picture's encoder and the engine, and the layers that encoders share."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import I32, Array, Dim, Tensor
from ferrule.ir.ops.spans import span_attention
from ferrule.nn.layers import heads, layer_norm, linear
from ferrule.nn.parameters import Settings, Weights


@dataclass(frozen=True)
class Rows:
    """A stretch of the prompt whose embeddings are the encoder's. They take the place of what
    `embed` gives, and `Step.tokens` is 0 there."""

    count: int
    columns: int = 0
    """For M-RoPE: the rows fill a grid this wide. If text would go on at p, row i has the
    coordinates (p, p + i // columns, p + i % columns), and text goes on after the largest."""
    both_ways: bool = False
    """Whether they see each other both ways, in the layers that have a window."""


@dataclass(frozen=True)
class Run:
    """One run of one of a projector's graphs."""

    key: Hashable
    """Names the graph, which is planned once for each key. Lengths that vary are `ir.Dim`s."""
    inputs: Mapping[str, Array]


class Projector(Protocol):
    """An encoder of pictures, bound to one checkpoint."""

    @property
    def placeholder(self) -> str:
        """The special token that the model's chat template writes for a picture."""

    @property
    def largest(self) -> Sequence[Hashable]:
        """The keys of the graphs that need the most memory. Between them they use every weight."""

    @property
    def both_ways(self) -> int:
        """The most rows that see each other both ways, all of which one step must hold."""

    def layout(self, height: int, width: int) -> Sequence[str | Rows]:
        """What takes the placeholder's place. Text may have special tokens."""

    def runs(self, pixels: Array) -> Iterable[Run]:
        """Of uint8[height, width, 3]. Other requests get their turns between two runs."""

    def graph(self, key: Any) -> Tensor:
        """The result of a run, whose last axis is as wide as the text model's embeddings."""

    def arrange(self, height: int, width: int, results: Sequence[Array]) -> Array:
        """From the result of each run to the rows of the `layout`, in order."""


def require_text(text: Settings, *architectures: str) -> None:
    """Another model of the same width may have the placeholder too, and would answer nonsense."""
    if text.architecture not in architectures:
        raise ModelError(
            f"it is for {' or '.join(architectures)}, and does not fit a {text.architecture} model"
        )


@dataclass(frozen=True)
class Tower:
    """The settings of a vision transformer."""

    layers: int
    width: int
    heads: int
    patch: int
    eps: float

    @classmethod
    def read(cls, settings: Settings) -> Tower:
        width = settings.count("vision.embedding_length")
        count = settings.count("vision.attention.head_count")
        if width % count:
            raise ModelError(f"its {count} heads do not divide its width of {width}")
        layers, patch = settings.count("vision.block_count"), settings.count("vision.patch_size")
        return cls(
            layers, width, count, patch, settings.number("vision.attention.layer_norm_epsilon")
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class Spans:
    """Groups of patches that lie end to end. A patch sees all of its own group, and no other."""

    rows: Tensor
    firsts: Tensor
    ends: Tensor

    @classmethod
    def fixed(cls, lengths: Sequence[int]) -> Spans:
        return cls(*(ir.constant(x, name) for name, x in cls.inputs(lengths).items()))

    @classmethod
    def given(cls, patches: int | Dim, name: str = "span") -> Spans:
        """Groups that each run gives, as `inputs` makes them."""
        return cls(*(ir.input(key, [patches], I32) for key in cls.inputs([1], name)))

    @staticmethod
    def inputs(lengths: Sequence[int], name: str = "span") -> dict[str, Array]:
        ends = np.repeat(np.cumsum(lengths), lengths)
        firsts = ends - np.repeat(lengths, lengths)
        named = {"rows": np.arange(len(ends)), "firsts": firsts, "ends": ends}
        return {f"{name}_{key}": values.astype(np.int32) for key, values in named.items()}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """From [patches, heads, head_dim] to [patches, heads * head_dim]."""
        mixed = span_attention(q, k, v, self.rows, self.firsts, self.ends, scale=scale)
        return mixed.reshape(q.shape[0], q.type.bounds[1] * v.width)


Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Each is x times a gate: the normal distribution function, or a sigmoid close to it."""
    if activation == "gelu":
        return ir.glu(x, x, activation="normal")
    slope = math.sqrt(8 / math.pi)
    gate = x * 1.702 if activation == "quick_gelu" else x * (x * x * (0.044715 * slope) + slope)
    return ir.glu(gate, x, activation="sigmoid")


def mlp(x: Tensor, up: Weights, down: Weights, activation: Activation) -> Tensor:
    return linear(activate(linear(x, up), activation), down, x.width)


def project(x: Tensor, w: Weights, tower: Tower) -> tuple[Tensor, ...]:
    """Queries, keys and values, whose weights a file may have as one."""
    parts = w.attn_qkv.split(*[tower.width] * 3) if w.attn_qkv else (w.attn_q, w.attn_k, w.attn_v)
    return tuple(heads(x, part, tower.heads, tower.head_dim) for part in parts)


def block(x: Tensor, w: Weights, tower: Tower, spans: Spans, activation: Activation) -> Tensor:
    """That of CLIP and SigLIP, over x[patches, width]."""
    q, k, v = project(layer_norm(x, w.ln1, tower.eps), w, tower)
    x = x + linear(spans.attend(q, k, v, tower.head_dim**-0.5), w.attn_out, tower.width)
    return x + mlp(layer_norm(x, w.ln2, tower.eps), w.ffn_up, w.ffn_down, activation)


def kernel(w: Weights, *shape: int | None, name: str = "weight") -> Tensor:
    """A convolution's weight, [out, channels, height, width], as the matrix for `ir.im2col`."""
    weight = w.tensor(name, *shape).origin
    assert isinstance(weight, ir.Weight)
    return ir.constant(weight.values().reshape(weight.shape[0], -1), weight.name)


@dataclass(frozen=True)
class Levels:
    """How an encoder wants its pixels: from 0 to 1, less `mean`, over `deviation`."""

    mean: Array
    deviation: Array

    @classmethod
    def read(cls, settings: Settings) -> Levels:
        def channels(key: str, least: float) -> Array:
            values = settings.metadata.get(name := f"{settings.architecture}.vision.{key}")
            listed: list[Any] = values if isinstance(values, list) and len(values) == 3 else [None]
            if not all(type(x) in (int, float) and least <= x <= 1e6 for x in listed):
                raise ModelError(f"its {name} is {values!r:.60}, and Ferrule needs 3 numbers")
            return np.array(values, np.float32)

        return cls(channels("image_mean", -1e6), channels("image_std", 1e-6))

    def __call__(self, pixels: Array) -> Array:
        return np.asarray((pixels / np.float32(255) - self.mean) / self.deviation, np.float32)


def resize(
    pixels: Array, height: int, width: int, method: Literal["bilinear", "bicubic", "lanczos"]
) -> Array:
    """Of uint8[height, width, 3], by Pillow, which the encoders were trained with."""
    from PIL import Image

    resized = Image.fromarray(pixels).resize((width, height), Image.Resampling[method.upper()])
    return np.asarray(resized)
