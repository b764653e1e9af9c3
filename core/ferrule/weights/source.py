"""Works out what a source names, and opens it.

Modules for the hub and for safetensors are imported on demand, so that a local GGUF, the source
that is quickest to open, does not wait for their dependencies.
"""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from ferrule.errors import InputError, ModelError
from ferrule.weights.adapter import Adapter, read_adapter
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.gguf_file import open_gguf
from ferrule.weights.mapping import expand_path, reading
from ferrule.weights.origin import Origin

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(?P<tag>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")


def open_checkpoint(
    source: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    progress: bool = False,
    mmproj: object = False,
) -> Checkpoint:
    """Opens a GGUF file or shard, a folder of safetensors, or `owner/repo[:tag]` on the hub.

    `quantize="q8_0"` quantizes safetensors once and keeps the result in the user's cache.
    `progress` shows downloading and quantizing on standard error; without it nothing is printed.
    `mmproj` is the load's option. If it is None, a repository's projector is downloaded with its
    model, and if it is True, also for a model that is already here.
    """
    found = _find(source, quantize, progress, mmproj)
    return _marked(found, Origin(_find, os.fspath(source), quantize))


def open_projector(source: str | os.PathLike[str]) -> Checkpoint | None:
    """Opens an mmproj file, or the encoder of pictures in a folder, if that has one."""
    found = _find_projector(os.fspath(source))
    return found and _marked(found, Origin(_reopen_projector, os.fspath(source), None))


def companion_of(source: str | os.PathLike[str]) -> Path | None:
    """What `Checkpoint.companion` would be, as far as the files on this machine tell."""
    path, name = expand_path(source), _HUB_NAME.fullmatch(os.fspath(source))
    if os.path.exists(path) or not name:  # noqa: PTH110 (this one raises nothing)
        return path if os.path.isdir(path) else None  # noqa: PTH112

    from ferrule.weights import hub

    found = hub.find_downloaded(name["repo"], name["tag"], quantizing=False)
    return found and hub.companion(name["repo"], found)


def _find_projector(source: str) -> Checkpoint | None:
    path = expand_path(source)
    with reading(path):
        if path.is_dir():
            from ferrule.weights import pocket_folder
            from ferrule.weights.conversion import open_tower

            if pocket_folder.is_pocket_folder(path):
                return pocket_folder.open_codec(path)
            return open_tower(path, path.resolve().name)
        if not path.exists():
            raise ModelError(
                f"Cannot open the projector {path}: no such file or folder. Give an mmproj file, "
                "or a folder of safetensors."
            )
        return open_gguf(path)


def _reopen_projector(source: str, quantize: str | None, progress: bool) -> Checkpoint:
    if (found := _find_projector(source)) is None:
        raise ModelError(f"This copy of {source} has no projector. Give every host the same files.")
    return found


def _marked(found: Checkpoint, origin: Origin) -> Checkpoint:
    tensors = {name: origin.mark(weight) for name, weight in found.tensors.items()}
    return replace(found, tensors=MappingProxyType(tensors))


def open_adapter(source: str | os.PathLike[str], base: Checkpoint) -> Adapter:
    """Opens a GGUF adapter or a PEFT folder, and checks it against `base`."""
    path = expand_path(source)
    with reading(path):
        if path.is_dir():
            from ferrule.weights.peft import read_peft

            return read_peft(path, base)
        if not path.exists():
            raise ModelError(
                f"Cannot open the adapter {path}: no such file or folder. Give a GGUF adapter, "
                "or a PEFT folder."
            )
        if path.suffix in (".safetensors", ".json"):
            raise ModelError(f"{path} is only part of an adapter. Name its folder, {path.parent}.")
        return read_adapter(path, base)


def _find(
    source: str | os.PathLike[str], quantize: str | None, progress: bool, mmproj: object = False
) -> Checkpoint:
    if quantize is not None and str(quantize).lower() != "q8_0":
        raise InputError(f"Cannot quantize to {quantize!r} on load: the only choice is 'q8_0'.")
    quantizing = quantize is not None
    path = expand_path(source)
    with reading(path):
        if path.exists():
            found = _open(path, path.resolve().name, quantizing, progress)
            return replace(found, companion=path if path.is_dir() else None)
        repo, fetched = fetch(source, quantizing, progress, mmproj)

        from ferrule.weights import hub

        found = _open(fetched, repo.partition("/")[2], quantizing, progress)
        return replace(found, companion=hub.companion(repo, fetched))


def _open(path: Path, name: str, quantizing: bool, progress: bool) -> Checkpoint:
    if path.is_dir():
        from ferrule.weights import cache, conversion, pocket_folder

        if pocket_folder.is_pocket_folder(path):
            if quantizing:
                raise InputError(f"{path} is a speech model, and only its GGUF can be quantized.")
            return pocket_folder.open_backbone(path)
        if quantizing:
            return cache.open_quantized(path, name, progress=progress)
        return conversion.open_folder(path, name)
    if path.suffix == ".safetensors":
        raise ModelError(f"{path} is only part of a model. Name its folder, {path.parent}.")
    if quantizing:
        raise _not_safetensors(path)
    return open_gguf(path)


def fetch(
    source: str | os.PathLike[str], quantizing: bool, progress: bool, mmproj: object = False
) -> tuple[str, Path]:
    """The repository that `source` names, and where its model now is on disk."""
    path = expand_path(source)
    missing = f"Cannot open {path}: no such file or folder."
    name = _HUB_NAME.fullmatch(os.fspath(source))
    if name is None or (not name["tag"] and path.suffix.lower() in _FILE_SUFFIXES):
        raise ModelError(
            f"{missing} Give a GGUF file, a folder of safetensors, or a hub name such as "
            "owner/repo or owner/repo:Q4_K_M."
        )
    repo, tag = name["repo"], name["tag"]
    if tag and quantizing:
        raise _not_safetensors(path)

    from ferrule.weights import hub

    found = hub.find_downloaded(repo, tag, quantizing=quantizing)
    if found and (mmproj is not True or hub.companion(repo, found)):
        return repo, found
    if not tag and path.parent.is_dir():
        raise ModelError(f"{missing} The hub was not asked, as {path.parent} is a folder here.")
    projector = mmproj is None or mmproj is True
    return repo, hub.download(repo, tag, quantizing=quantizing, progress=progress, mmproj=projector)


def _not_safetensors(path: Path) -> InputError:
    return InputError(
        f"quantize applies only to safetensors, and {path} names a GGUF file. Leave it out."
    )
