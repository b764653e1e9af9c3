"""The models that a router offers, and what can be told of them without loading them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ferrule.engine.projectors import sees
from ferrule.errors import FerruleError
from ferrule.models.registry import SPEAKS
from ferrule.weights import hub
from ferrule.weights.source import open_checkpoint


@dataclass(frozen=True)
class Entry:
    source: str
    """An absolute path, or a name on the hub."""
    flags: tuple[str, ...] = ()
    """For its `ferrule serve`."""
    load_on_startup: bool = False
    stop_timeout: float = 10
    mmproj: str | bool | None = None
    """The load option that its flags give."""


def find_models(folder: Path) -> dict[str, Path]:
    """By path within the folder. One that has a subfolder to itself takes the subfolder's name."""
    found: dict[str, Path] = {}
    for place, models in _walk(folder, ()):
        prefix = place.relative_to(folder)
        for stem, path in models.items():
            alone = len(models) == 1 and place != folder and prefix.as_posix() not in found
            name = (prefix if alone else prefix / stem).as_posix()
            found["".join(x if x.isprintable() else "?" for x in name)] = path
    return found


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, dict[str, Path]]]:
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    files = [path.name for path in paths if path.is_file()]
    models = {stem: folder / shards[0] for stem, shards in hub.gguf_models(files).items()}
    if "config.json" in files and any(name.endswith(".safetensors") for name in files):
        models["safetensors"] = folder
    yield folder, models
    above = (*above, folder.resolve())
    for path in paths:
        if path.is_dir() and path.resolve() not in above:
            with contextlib.suppress(PermissionError):  # Such as a disk's lost+found.
                yield from _walk(path, above)


def modalities(entry: Entry) -> dict[str, list[str]]:
    """Nothing is fetched. A model whose files cannot be read yet is taken to write text."""
    try:
        output = _output(entry.source)
        # A repository's projector may be downloaded after its model.
        ask = _sees if Path(entry.source).is_absolute() else sees
        seeing = output == "text" and ask(entry.source, entry.mmproj)
    except (FerruleError, OSError):
        output, seeing = "text", False
    inputs = ["text", "image"] if seeing else ["text"]
    return {"input_modalities": inputs, "output_modalities": [output]}


_sees = functools.cache(sees)
"""It is asked only once the model's files are there."""


@functools.cache
def _output(source: str) -> str:
    path: Path | None = Path(source)
    if not Path(source).is_absolute():
        repo, _, tag = source.partition(":")
        path = hub.find_downloaded(repo, tag or None, quantizing=False)
    if not path:
        raise FileNotFoundError(source)
    metadata = open_checkpoint(path).metadata
    if (name := metadata.get("general.architecture")) == SPEAKS:
        return "audio"
    return "text" if metadata.get(f"{name}.attention.causal", True) else "embeddings"
