"""The plugin that gives Ferrule's own architectures. Each file of this package lists its own."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from ferrule import models
from ferrule.plugin import hookimpl


@hookimpl
def ferrule_architectures() -> Mapping[str, Any]:
    return _gathered("ARCHITECTURES", "")


@hookimpl
def ferrule_layouts() -> Mapping[str, Any]:
    return _gathered("LAYOUTS", "_layout")


def projectors() -> Mapping[str, Any]:
    return _gathered("PROJECTORS", "_vision")


def _gathered(table: str, ending: str) -> dict[str, Any]:
    """Only files with that `ending` are imported, so a GGUF's load pays for no layout."""
    found: dict[str, Any] = {}
    for _, name, _ in pkgutil.iter_modules(models.__path__):
        if ending == next(filter(name.endswith, ("_layout", "_vision")), ""):
            found |= getattr(importlib.import_module(f"{models.__name__}.{name}"), table, {})
    return found
