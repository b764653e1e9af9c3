"""Finds an architecture by its GGUF name."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ferrule.errors import ModelError
from ferrule.models import bundled
from ferrule.nn import Encoder, Settings, Weights
from ferrule.nn.vision import Projector
from ferrule.plugin.architectures import Catalogue

Architecture = Callable[[Settings, Weights], Encoder]

ProjectorType = Callable[[Settings, Weights, Settings], Projector]
"""Of its own file's settings, which are those under `clip.`, its weights, and the text model's
settings."""

HEADS = "eagle3", "dflash"
"""The architectures of the files that need a target to run."""

SPEAKS = "pockettts"
"""The architecture that gives sound, and has an engine of its own."""

_ARCHITECTURES = Catalogue("ferrule_architectures")
_projectors = functools.cache(bundled.projectors)


def find_architecture(name: object) -> Architecture:
    if not isinstance(name, str):
        raise ModelError("its metadata has no general.architecture")
    found: Architecture | None = _ARCHITECTURES.get(name)
    if found is None and name == SPEAKS:
        raise ModelError(f"it is a speech model ({name}), which only speaks. Use `ferrule speak`")
    if found is None and name in HEADS:
        raise ModelError(
            f"it is a head ({name}) that only drafts for another model. Give it as draft"
        )
    if found is None:
        known = _ARCHITECTURES.listing()
        raise ModelError(f"its architecture is {name!r:.60}, and Ferrule runs only: {known}")
    return found


def find_projector(name: object) -> ProjectorType:
    found: ProjectorType | None = _projectors().get(name) if isinstance(name, str) else None
    if found is None:
        known = ", ".join(sorted(_projectors()))
        raise ModelError(f"its projector type is {name!r:.60}, and Ferrule runs only: {known}")
    return found


def knows_projector(name: object) -> bool:
    return isinstance(name, str) and name in _projectors()
