"""Writes a PEFT folder as a GGUF adapter."""

from __future__ import annotations

from pathlib import Path

from ferrule.errors import InputError
from ferrule.weights import open_checkpoint
from ferrule.weights.adapter import HEAD, TABLE, write_adapter
from ferrule.weights.gguf_file import shard_paths
from ferrule.weights.mapping import expand_path
from ferrule.weights.peft import CONFIG
from ferrule.weights.source import open_adapter


def is_peft(source: str) -> bool:
    folder = expand_path(source)
    return (folder / CONFIG).is_file() and not (folder / "config.json").exists()


def import_adapter(source: str, base: str, path: Path, *, progress: bool) -> list[str]:
    """Gives any warnings."""
    checkpoint = open_checkpoint(base, progress=progress)
    files = shard_paths(checkpoint.path) if checkpoint.path.is_file() else ()
    if path.exists() and any(file.exists() and path.samefile(file) for file in files):
        raise InputError(f"{path} is the base model. Write the adapter to another file.")
    pairs = open_adapter(source, checkpoint).pairs
    # Each pair may have its own alpha, and a file has one. So b is scaled, and alpha is 0 for none.
    scaled = {name: (a.values(), b.values() * scale) for name, (a, b, scale) in pairs.items()}
    write_adapter(path, checkpoint.metadata["general.architecture"], 0.0, scaled)
    if HEAD not in checkpoint.tensors and pairs.keys() & {TABLE, HEAD}:
        return [
            "It adapts the embeddings or the head of a model that has them tied, which Ferrule "
            "runs and llama.cpp does not. For llama.cpp, merge it with --lora."
        ]
    return []
