"""Writes a result whole or not at all."""

from __future__ import annotations

from pathlib import Path

from ferrule.errors import InputError
from ferrule.weights.replacing import check_writable, replacing, writing

_MODEL_SUFFIXES = (".gguf", ".safetensors")


def check(path: Path) -> None:
    """Refuses a path before the work is done, if writing there would fail or destroy a model."""
    if not _is_stream(path) and check_writable(path.resolve()).exists():
        with path.open("rb") as file:
            if path.suffix in _MODEL_SUFFIXES or file.read(4) == b"GGUF":
                raise InputError(f"{path} is a model, which this would overwrite. Name a new file.")


def write(path: Path, text: str) -> None:
    data = text.encode(errors="replace")
    if _is_stream(path):
        with writing(path):
            path.write_bytes(data)
    else:
        with replacing(path.resolve(), len(data)) as file:
            file.write(data)


def _is_stream(path: Path) -> bool:
    """A pipe or a terminal, which cannot be renamed over."""
    return path.is_fifo() or path.is_char_device()
