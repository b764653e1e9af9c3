"""Writes a result whole or not at all."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ferrule.errors import InputError

_MODEL_SUFFIXES = (".gguf", ".safetensors")


def check(path: Path) -> None:
    """Refuses a path before the work is done, if writing there would fail or destroy a model."""
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
    if not path.resolve().parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist.")
    if path.is_file():
        with path.open("rb") as file:
            if path.suffix in _MODEL_SUFFIXES or file.read(4) == b"GGUF":
                raise InputError(f"{path} is a model, which this would overwrite. Name a new file.")


def write(path: Path, text: str) -> None:
    data = text.encode(errors="replace")
    try:
        if path.exists() and not path.is_file():  # A pipe or a terminal cannot be renamed over.
            path.write_bytes(data)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".ferrule-") as folder:
            draft = Path(folder, target.name)
            draft.write_bytes(data)
            draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
