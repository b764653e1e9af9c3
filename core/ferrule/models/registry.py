"""Finds an architecture by its GGUF name."""

from __future__ import annotations

from collections.abc import Callable

from ferrule.errors import ModelError
from ferrule.nn import Encoder, Settings, Weights
from ferrule.plugin.architectures import Catalogue

Architecture = Callable[[Settings, Weights], Encoder]

HEADS = "eagle3", "dflash"
"""The architectures of the files that need a target to run."""

_ARCHITECTURES = Catalogue("ferrule_architectures")


def find_architecture(name: object) -> Architecture:
    if not isinstance(name, str):
        raise ModelError("its metadata has no general.architecture")
    found: Architecture | None = _ARCHITECTURES.get(name)
    if found is None and name in HEADS:
        raise ModelError(
            f"it is a head ({name}) that only drafts for another model. Give it as draft"
        )
    if found is None:
        known = _ARCHITECTURES.listing()
        raise ModelError(f"its architecture is {name!r:.60}, and Ferrule runs only: {known}")
    return found
