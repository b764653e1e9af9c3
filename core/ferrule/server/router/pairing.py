"""Which projector in a models folder goes with which model."""

from __future__ import annotations

import re
from pathlib import Path

from ferrule.engine.projectors import projector_type
from ferrule.errors import FerruleError
from ferrule.models.registry import knows_projector
from ferrule.weights import hub
from ferrule.weights.gguf_file import read_metadata

_NOT_A_NAME = re.compile(r"model|gguf|ud|([it]?q\d+_|b?f16|fp?32|(mx|nv)?fp\d)\w*|q\d")


def projector_beside(model: Path) -> Path | None:
    """One that is named after it, or else one that names no other, if it is the only model there.

    A wrong one would stop the load, or worse would not. So a doubt leaves the model reading text.
    """
    if not model.is_file():
        return None
    files = [x.name for x in model.parent.iterdir() if x.is_file() and not x.name.startswith(".")]
    projectors = [name for name in files if re.search(r"(?is)mmproj.*\.gguf$", name)]
    named = [name for name in projectors if _family(name) == _family(model.name)]
    alone = len({*map(_family, hub.gguf_models(files))}) == 1
    unnamed = [x for x in projectors if alone and not (_family(x) and _family(model.name))]
    fitting = [x for x in named or unnamed if _fits(model.with_name(x), model)]
    if len({*map(_family, fitting)}) != 1:
        return None
    best = hub.pick_projector(fitting)
    return model.with_name(best) if best else None


def _family(name: str) -> tuple[str, ...]:
    """The words that the files of one model share, whatever their quantization."""
    bare = re.sub(r"-\d{5}-of-\d{5}", "", name.lower()).replace("mmproj", "-")
    words = (word.strip("_") for word in re.split(r"[-. ]", bare))
    return tuple(word for word in words if word and not _NOT_A_NAME.fullmatch(word))


def _fits(projector: Path, model: Path) -> bool:
    try:
        eyes, text = read_metadata(projector), read_metadata(model)
    except (FerruleError, OSError):
        return False
    width = text.get(f"{text.get('general.architecture')}.embedding_length")
    kind = projector_type(eyes)
    return knows_projector(kind) and eyes.get("clip.vision.projection_dim", width) == width
