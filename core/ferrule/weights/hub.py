"""Finds a model on the Hugging Face hub, and downloads only the files that loading it needs."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants

from ferrule.errors import InputError, ModelError
from ferrule.weights.conversion import CONFIG, PROCESSOR_FILES, read_config
from ferrule.weights.gguf_file import shard_names
from ferrule.weights.pooling_config import MODULES, pooling_file
from ferrule.weights.safetensors_file import INDEX, SINGLE, weight_file_names
from ferrule.weights.settings import read_settings
from ferrule.weights.tokenizer_config import TOKENIZER, TOKENIZER_FILES

DEFAULT_TAG = "Q4_K_M"
_PROJECTOR_TAGS = "F16", "BF16", "F32", "Q8_0"

_TAG = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d|B?F16|FP?32|(?:MX|NV)FP4|FP16)\w*)(?=[-./]|$)", re.I
)
_COMPANION = re.compile(
    r"mmproj|(?:^|\.)imatrix[^-]*\.gguf$|^(?:mtp|dflash|dspark|eagle3)-", re.IGNORECASE
)
"""What is published beside a model: a projector, an importance matrix, or a drafting head."""


def find_downloaded(repo: str, tag: str | None, *, quantizing: bool) -> Path | None:
    """The model's file or folder in the hub's cache, if all of it is there. No network is used."""
    snapshot, files = _snapshot(repo)
    if not quantizing and (shards := _pick_gguf(files, tag or DEFAULT_TAG)):
        return snapshot / shards[0] if files.issuperset(shards) else None
    # Weights are downloaded last, so if they are whole then the optional files are here too.
    if tag is None and files.issuperset([CONFIG, TOKENIZER, *weight_file_names(snapshot)]):
        lacking = _may_lack_pooling(snapshot, files) or _lacks_processor(snapshot, files)
        return None if lacking else snapshot
    return None


def companion(repo: str, model: Path) -> Path | None:
    """Where the projector of a downloaded model is, if it may have one. No network is used."""
    if model.is_dir():
        return model
    snapshot, files = _snapshot(repo)
    return snapshot / name if (name := pick_projector(files)) else None


def pick_projector(files: Collection[str]) -> str | None:
    """The one that loses nothing, in the fewest bytes and with the plainest name."""

    def rank(name: str) -> tuple[int, int, str]:
        tag = _tag_of(name[: -len(".gguf")])
        return [*_PROJECTOR_TAGS, tag].index(tag), len(name), name

    named = (name for name in files if "mmproj" in PurePosixPath(name).name.lower())
    return min((name for name in named if name.lower().endswith(".gguf")), key=rank, default=None)


def _lacks_processor(snapshot: Path, files: set[str]) -> bool:
    """A download for text alone leaves out the files that say how a picture is resized."""
    sees = read_settings(snapshot / CONFIG).get("vision_config")
    return bool(sees) and files.isdisjoint(PROCESSOR_FILES)


def _may_lack_pooling(snapshot: Path, files: set[str]) -> bool:
    """transformers downloads an embedding model without the files that say how it is pooled."""
    if MODULES in files:
        return pooling_file(snapshot) not in (None, *files)
    classes = read_settings(snapshot / CONFIG).get("architectures")
    return isinstance(classes, list) and any(str(name).endswith("Model") for name in classes)


def download(
    repo: str, tag: str | None, *, quantizing: bool, progress: bool, mmproj: bool = False
) -> Path:
    with contextlib.nullcontext() if progress else _silence():
        try:
            files = _list_files(repo)
        except ModelError:
            if tag is None and (found := _best_downloaded(repo)):
                return found
            raise
        shards = _choose(repo, files, tag, quantizing)
        if not shards:
            return _download_folder(repo, files, progress)
        if mmproj and (projector := pick_projector(files)):  # First, so that a whole model has it.
            _download_file(repo, projector, progress)
        paths = [_download_file(repo, name, progress) for name in shards]
        return paths[0]


def _list_files(repo: str) -> set[str]:
    with _explained(repo):  # `list_repo_files` has no timeout, and would hang on a dead network.
        info = huggingface_hub.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return {file.rfilename for file in info.siblings or ()}


def _best_downloaded(repo: str) -> Path | None:
    """A model that is whole, though only the hub could confirm that it has nothing better."""
    snapshot, files = _snapshot(repo)
    if files.issuperset([CONFIG, *weight_file_names(snapshot)]):
        return snapshot
    shards = _only_gguf(files)
    return snapshot / shards[0] if shards and files.issuperset(shards) else None


def _choose(repo: str, files: set[str], tag: str | None, quantizing: bool) -> list[str]:
    """The shards of the GGUF to load, or none if it is to be the safetensors."""
    has_safetensors = CONFIG in files and not files.isdisjoint([SINGLE, INDEX])
    shards = _pick_gguf(files, tag or DEFAULT_TAG)
    if tag is None and has_safetensors and (quantizing or not shards):
        return []
    tags = ", ".join(sorted({_tag_of(name) for name in gguf_models(files)}))
    if not tags and not has_safetensors:
        raise ModelError(f"{repo} has neither GGUF files nor a model in safetensors.")
    if not tags:
        raise ModelError(f"{repo} has no GGUF files, only safetensors. Leave out ':{tag}'.")
    if quantizing:
        raise InputError(f"quantize applies only to safetensors, and {repo} has only GGUF files.")
    if shards := shards or (_only_gguf(files) if tag is None else []):
        return shards
    raise ModelError(
        f"{repo} has no GGUF tagged {tag or DEFAULT_TAG}. Name one of these, as {repo}:TAG: {tags}."
    )


def gguf_models(files: Collection[str]) -> dict[str, list[str]]:
    """Each GGUF model's shards, by its path without shard number or suffix."""
    models = {}
    for file in sorted(map(PurePosixPath, files)):
        if file.suffix.lower() == ".gguf" and not _COMPANION.search(file.name):
            name = re.sub(r"-\d{5}-of-\d{5}$", "", str(file.with_suffix("")))
            if name not in models:
                models[name] = [str(file.with_name(shard)) for shard in shard_names(file.name)]
    return models


def _tag_of(name: str) -> str:
    tags = _TAG.findall(name)
    return str(tags[-1]).upper() if tags else PurePosixPath(name).name


def _pick_gguf(files: Collection[str], tag: str) -> list[str]:
    """A tag is a quantization, or a file's whole name. The plainest name wins a tie."""
    models = gguf_models(files)
    wanted = tag.upper().removesuffix(".GGUF")
    matches = [
        name for name in models if wanted in (_tag_of(name), PurePosixPath(name).name.upper())
    ]
    return models[min(matches, key=len)] if matches else []


def _only_gguf(files: Collection[str]) -> list[str]:
    models = list(gguf_models(files).values())
    return models[0] if len(models) == 1 else []


def _snapshot(repo: str) -> tuple[Path, set[str]]:
    """The cached folder of the main branch, and the files in it."""
    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        snapshot = root / "snapshots" / (root / "refs" / "main").read_text("utf-8").strip()
    except (OSError, ValueError):
        return root, set()
    files = (path for path in snapshot.rglob("*") if path.is_file())
    return snapshot, {path.relative_to(snapshot).as_posix() for path in files}


def _download_folder(repo: str, files: set[str], progress: bool) -> Path:
    folder = _download_file(repo, CONFIG, progress=False).parent
    read_config(folder)  # Refuses a model that cannot run before gigabytes of it are fetched.
    for name in (*TOKENIZER_FILES, *PROCESSOR_FILES, MODULES):
        if name in files:
            _download_file(repo, name, progress=False)
    if pooling := pooling_file(folder):
        _download_file(repo, pooling, progress=False)
    if SINGLE not in files:
        _download_file(repo, INDEX, progress=False)
    for name in weight_file_names(folder):
        _download_file(repo, name, progress)
    return folder


def _download_file(repo: str, name: str, progress: bool) -> Path:
    from ferrule.weights.progress import Bar, HiddenBar  # Slow to import, and rarely needed.

    with _explained(repo):
        bar_class = Bar if progress else HiddenBar
        return Path(huggingface_hub.hf_hub_download(repo, name, tqdm_class=bar_class))


@contextlib.contextmanager
def _explained(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"Cannot open {repo}: no such file or folder, and no such model on the hub. "
            "Check the name; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # The HTTP client and Xet share no narrower base class.
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise ModelError(
            f"Cannot open {repo}: no such file or folder here, and fetching it from the hub "
            f"failed: {cause}."
        ) from error


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    from huggingface_hub.utils import logging as hub_logging

    level = hub_logging.get_verbosity()
    hub_logging.set_verbosity(logging.CRITICAL + 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        hub_logging.set_verbosity(level)
