"""Refuses an output's name before any work is done."""

from __future__ import annotations

import os
from pathlib import Path

from ferrule.errors import InputError


def check_destination(out: str) -> Path:
    path = Path(out)
    if path.suffix.lower() != ".gguf":
        raise InputError(f"The output's name must end in .gguf, and {out!r} does not.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder {path.parent} is read-only.")
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it exists, and is not a regular file.")
    return path
