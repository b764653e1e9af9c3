"""Works out what a source names, and opens it."""

from __future__ import annotations

import os
from pathlib import Path

from ferrule.errors import InputError
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.gguf_file import open_gguf


def open_checkpoint(
    source: str | os.PathLike[str], *, quantize: str | None = None, progress: bool = False
) -> Checkpoint:
    """Opens a GGUF file."""
    if quantize is not None:
        raise InputError(f"quantize applies only to safetensors, and {source} is a GGUF file.")
    return open_gguf(Path(source).expanduser())
