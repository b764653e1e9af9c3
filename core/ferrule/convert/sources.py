"""Opens the model to convert, with none of its tensors read, and metadata that llama.cpp takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferrule.convert.vocabulary import TOKENIZER_JSON, with_arrays
from ferrule.errors import InputError, ModelError
from ferrule.weights import open_checkpoint
from ferrule.weights.adapter import TABLE
from ferrule.weights.conversion import plan_conversion
from ferrule.weights.gguf_file import read_packed_metadata, shard_paths
from ferrule.weights.mapping import expand_path
from ferrule.weights.pieces import SourceTensor
from ferrule.weights.pocket_folder import is_pocket_folder
from ferrule.weights.source import fetch


@dataclass(frozen=True)
class Source:
    name: str
    metadata: Mapping[str, Any]
    tensors: tuple[SourceTensor, ...]
    packed: Mapping[str, bytes]
    """A GGUF's metadata as it is stored, which keeps the exact types that llama.cpp insists on."""
    files: tuple[Path, ...] = ()
    """The GGUF files that are read."""
    warnings: tuple[str, ...] = ()


def locate(source: str, *, progress: bool) -> tuple[Path, str]:
    """Where the model is, once it is downloaded, and its name."""
    if (path := expand_path(source)).exists():
        return path, path.resolve().name
    try:
        # Without a tag, a repository's safetensors are wanted and not its quantized files.
        repo, path = fetch(source, ":" not in source, progress)
    except InputError:
        raise ModelError(
            f"{source} has only GGUF files. Name the one to convert, such as {source}:F16."
        ) from None
    return path, repo.partition("/")[2]


def open_source(source: str, *, progress: bool) -> Source:
    path, name = locate(source, progress=progress)
    if path.is_dir():
        return _open_folder(source, path, name)
    checkpoint = open_checkpoint(path)
    if not checkpoint.tensors:
        raise ModelError(f"{source} has no tensors, so there is nothing to convert.")
    if checkpoint.metadata.get("general.type") == "adapter":
        raise ModelError(
            f"{source} is an adapter. To merge it, convert its base model with --lora."
        )
    tensors = tuple(map(SourceTensor.of, checkpoint.tensors.values()))
    files = shard_paths(path)
    metadata, packed = checkpoint.metadata, read_packed_metadata(checkpoint.path)
    if TOKENIZER_JSON in metadata and "tokenizer.ggml.tokens" not in metadata:
        metadata = with_arrays(source, metadata, _vocabulary_size(tensors))
        packed = {key: data for key, data in packed.items() if not key.startswith("tokenizer.")}
    return Source(source, metadata, tensors, packed, files)


def _open_folder(source: str, folder: Path, name: str) -> Source:
    if is_pocket_folder(folder):
        raise ModelError(
            f"{source} is a speech model, which runs as it is. llama.cpp's converter writes its "
            "GGUF files."
        )
    conversion = plan_conversion(folder, name)
    if TOKENIZER_JSON not in conversion.metadata:
        raise ModelError(f"{source} has no tokenizer.json, and a GGUF file needs a vocabulary.")
    metadata = with_arrays(source, conversion.metadata, _vocabulary_size(conversion.tensors))
    scaling = f"{metadata['general.architecture']}.rope.scaling"
    warnings = tuple(
        f"llama.cpp does not read YaRN's beta_{end} from a file. Run it with "
        f"--yarn-beta-{end} {beta:g}."
        for end, usual in (("fast", 32), ("slow", 1))
        if (beta := metadata.get(f"{scaling}.yarn_beta_{end}", usual)) != usual
    )
    return Source(source, metadata, conversion.tensors, {}, warnings=warnings)


def _vocabulary_size(tensors: tuple[SourceTensor, ...]) -> int | None:
    return next((part.shape[0] for part in tensors if part.name == TABLE), None)
