"""What a loaded model says of itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferrule.weights import Checkpoint


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    """In NumPy's order: a matrix is (output rows, input columns)."""
    type: str
    nbytes: int


@dataclass(frozen=True)
class ModelInfo:
    path: Path
    architecture: str
    file_type: str
    context: int
    vocabulary: int
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    adapters: tuple[tuple[Path, float], ...] = ()
    """Each one's path and the scale that it was loaded with. Its place here is its id."""
    modalities: tuple[str, ...] = ("text",)
    """What a chat's messages may hold: also "image", if it has a projector."""


def describe(checkpoint: Checkpoint, context: int, vocabulary: int) -> ModelInfo:
    metadata = dict(checkpoint.metadata)
    tensors = {
        n: TensorInfo(w.shape, w.dtype.name, w.nbytes) for n, w in checkpoint.tensors.items()
    }
    kind = metadata["general.architecture"]
    return ModelInfo(
        checkpoint.path, kind, checkpoint.file_type, context, vocabulary, metadata, tensors
    )
