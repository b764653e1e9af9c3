"""Keeps the quantized copy of a safetensors folder, so that only the first load pays for it."""

from __future__ import annotations

import hashlib
import os
import re
import time
from pathlib import Path

import platformdirs

from ferrule import system
from ferrule.errors import InputError, ModelError
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.conversion import CONFIG, Conversion, plan_conversion
from ferrule.weights.gguf_file import open_gguf
from ferrule.weights.pooling_config import MODULES, pooling_file
from ferrule.weights.replacing import sweep, writing
from ferrule.weights.safetensors_file import weight_file_names
from ferrule.weights.tokenizer_config import TOKENIZER_FILES

FORMAT_VERSION = 3
"""Raise it whenever the same folder would convert to different bytes."""

_VERSION_KEY = "ferrule.cache.version"
_SOURCE_KEY = "ferrule.cache.source"
_SEAL_KEY = "ferrule.cache.mtime"


def open_quantized(folder: Path, name: str, *, progress: bool) -> Checkpoint:
    label = re.sub(r"[^A-Za-z0-9._-]+", "-", name)[:80].strip(".-") or "model"
    directory = platformdirs.user_cache_path("ferrule") / "quantized"
    path = directory / f"{label}-{_digest(folder.resolve())[:16]}.q8_0.gguf"
    identity = _identity(folder)
    if cached := _open_if_sound(path, identity):
        return cached

    conversion = plan_conversion(folder, name)
    try:
        with writing(path):
            directory.mkdir(parents=True, exist_ok=True)
            with path.with_suffix(".lock").open("ab") as lock, system.locked(lock, wait=True):
                # Another process may have got there first.
                cached = _open_if_sound(path, identity)
                return cached or _build(path, identity, conversion, progress)
    except InputError as error:
        raise ModelError(
            f"{error} It is the quantized copy of {name}: point XDG_CACHE_HOME elsewhere, or load "
            "without quantize."
        ) from error


def _build(path: Path, identity: str, conversion: Conversion, progress: bool) -> Checkpoint:
    from ferrule.weights.quantize import write_q8_0  # Its imports would slow every later load.

    # In the past, and even, since some file systems count time in steps of two seconds.
    seal = int(time.time()) // 2 * 2 - 2
    stamp = {_VERSION_KEY: FORMAT_VERSION, _SOURCE_KEY: identity, _SEAL_KEY: seal}
    sweep(path)
    write_q8_0(path, {**conversion.metadata, **stamp}, conversion.tensors, progress=progress)
    os.utime(path, (time.time(), seal))
    return open_gguf(path)


def _identity(folder: Path) -> str:
    """Changes when any file that conversion reads is changed, added or removed."""
    files = []
    pooling = filter(None, [MODULES, pooling_file(folder)])
    for name in (CONFIG, *TOKENIZER_FILES, *pooling, *weight_file_names(folder)):
        if (path := folder / name).exists():
            status = path.stat()
            files.append((name, path.resolve(), status.st_size, status.st_mtime_ns))
    return _digest(files)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _open_if_sound(path: Path, identity: str) -> Checkpoint | None:
    """A cache file records its own modification time. That gives away a later write to any part
    of it, without the cost of a checksum over all the weights at every load."""
    try:
        checkpoint = open_gguf(path)
        expected = (FORMAT_VERSION, identity, path.stat().st_mtime)
    except (ModelError, OSError):
        return None
    found = tuple(checkpoint.metadata.get(key) for key in (_VERSION_KEY, _SOURCE_KEY, _SEAL_KEY))
    return checkpoint if found == expected else None
