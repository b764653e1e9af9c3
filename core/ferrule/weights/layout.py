"""How an architecture's safetensors become GGUF's keys and tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ferrule.weights.rules import Rule
from ferrule.weights.settings import Settings


@dataclass(frozen=True)
class Table:
    keys: Mapping[str, Any]
    """The metadata under the architecture's prefix."""
    rules: Iterable[Rule]
    """Between them they must account for every tensor in the folder."""
    tokenizer: Mapping[str, Any] = field(default_factory=dict)
    """Keys under `tokenizer.ggml.` that hold whatever the folder says."""
    template: str | None = None
    """The chat template of a folder that has none."""


@dataclass(frozen=True)
class TowerLayout:
    """How the encoder of pictures in a folder becomes the keys and tensors of an mmproj file."""

    projector: str
    """Its `clip.projector_type`."""
    prefixes: tuple[str, ...]
    """How the names of its tensors start. A folder with none of them has no encoder."""
    table: Callable[[Settings, Settings, Collection[str]], Table]
    """Of the whole config, the image processor's, and the names of the encoder's tensors. Its keys
    are those under `clip.`."""


@dataclass(frozen=True)
class Layout:
    architecture: str
    table: Callable[[Settings, Collection[str]], Table]
    """Of the config and the names of the folder's tensors."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for the keys that a config leaves out."""
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """For keys that change the arithmetic, the values that the architecture can express."""
    _: KW_ONLY
    quantization: str | None = None
    """The `quant_method` whose tensors its rules read."""
    tower: TowerLayout | None = None
