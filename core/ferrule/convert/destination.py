"""Refuses an output's name before any work is done."""

from __future__ import annotations

from pathlib import Path

from ferrule.errors import InputError
from ferrule.weights.replacing import check_writable


def check_destination(out: str) -> Path:
    path = Path(out)
    if path.suffix.lower() != ".gguf":
        raise InputError(f"The output's name must end in .gguf, and {out!r} does not.")
    return check_writable(path)
