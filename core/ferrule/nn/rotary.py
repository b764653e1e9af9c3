"""Rotary positions, with the scalings that stretch them over a longer context."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from ferrule import ir
from ferrule.errors import ModelError
from ferrule.ir import Array, Tensor
from ferrule.nn.parameters import Settings, Weights
from ferrule.nn.step import Step


@dataclass(frozen=True)
class Rotation:
    """One step's angles, which all its layers share."""

    cos: Tensor
    sin: Tensor
    adjacent: bool

    def __call__(self, heads: Tensor) -> Tensor:
        return ir.rope(heads, self.cos, self.sin, adjacent=self.adjacent)


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    magnitude: float
    adjacent: bool
    axes: Tensor | None = None
    """The coordinate that turns each pair, if they do not all follow the position."""

    @classmethod
    def load(
        cls,
        settings: Settings,
        w: Weights,
        head_dim: int,
        *,
        adjacent: bool,
        whole_pairs: bool = True,
    ) -> Rope:
        """Where a file does not say, `whole_pairs` widens YaRN's ramp to start and end at one."""
        width = settings.count("rope.dimension_count", head_dim)
        base = settings.number("rope.freq_base", 10000.0)
        frequencies = _frequencies(base, width, head_dim)
        # Old files name no type and mean linear; some write a factor of 0 for none.
        scaling = settings.choice("rope.scaling.type", "linear", "none", "yarn")
        factor = (
            settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 1)) or 1
        )
        magnitude = 1.0
        if scaling == "linear":
            frequencies /= factor
        elif scaling == "yarn":
            stretched = _yarn_share(settings, base, width, whole_pairs)
            frequencies *= stretched / factor + (1 - stretched)
            # Not `yarn_attn_factor`, which llama.cpp ignores too: its converter writes there
            # both a config's replacement for this and another kind of config's multiplier.
            magnitude = 0.1 * math.log(max(factor, 1)) + 1
        magnitude *= settings.number("rope.scaling.attn_factor", 1)
        scaled = ir.constant(frequencies, "rope_frequencies")
        if w.rope_freqs:  # Llama 3's scaling, which the file has as a divisor for each frequency.
            scaled = scaled / w.rope_freqs.weight(width // 2)
        return cls(scaled, magnitude, adjacent)

    @classmethod
    def sliding(cls, settings: Settings, head_dim: int, *, adjacent: bool) -> Rope:
        """That of the layers with a window, which no scaling stretches."""
        width = settings.count("rope.dimension_count_swa", head_dim)
        frequencies = _frequencies(settings.number("rope.freq_base_swa", 10000.0), width, head_dim)
        return cls(ir.constant(frequencies, "sliding_rope_frequencies"), 1.0, adjacent)

    def interleaved(self, settings: Settings) -> Rope:
        """M-RoPE: pairs follow time, height and width in turn, until the last two have as many as
        their sections say. The rest follow time."""
        sections = np.array(settings.counts("rope.dimension_sections", 3)[:3])
        turn, axis = np.divmod(np.arange(self.frequencies.width), 3)
        return replace(self, axes=ir.constant(axis * (turn < sections[axis]), "rope_axes"))

    def at(self, step: Step) -> Rotation:
        if self.axes is None:
            places = ir.cast(step.positions, dtype=ir.F32).reshape(step.positions.shape[0], 1)
        else:
            places = ir.cast(ir.gather(step.coordinates, self.axes, axis=1), dtype=ir.F32)
        angles = places * self.frequencies
        cos, sin = ir.cos(angles), ir.sin(angles)
        if self.magnitude != 1:
            cos, sin = cos * self.magnitude, sin * self.magnitude
        return Rotation(cos, sin, self.adjacent)


def _frequencies(base: float, width: int, head_dim: int) -> Array:
    if base <= 1 or width % 2 or width > head_dim:
        raise ModelError(f"its rope has base {base} and turns {width} of {head_dim} values")
    return np.asarray(base ** (-np.arange(0, width, 2) / width))


def _yarn_share(settings: Settings, base: float, width: int, whole_pairs: bool) -> Array:
    """How far each pair is stretched: not at all if it turns often within the original context,
    and fully if it turns less than once."""
    context = settings.count(
        "rope.scaling.original_context_length", settings.count("context_length")
    )

    def pair_that_turns(key: str, default: float) -> float:
        turns = settings.number(key, default) or default
        return width * math.log(context / (turns * 2 * math.pi)) / (2 * math.log(base))

    first = max(pair_that_turns("rope.scaling.yarn_beta_fast", 32), 0)
    last = min(pair_that_turns("rope.scaling.yarn_beta_slow", 1), width - 1)
    if settings.flag("rope.scaling.yarn_truncate", whole_pairs):
        first, last = math.floor(first), math.ceil(last)
    return np.clip((np.arange(width // 2) - first) / max(last - first, 1e-3), 0, 1)
