"""The hooks of a module named by a `ferrule.architectures` entry point, and the search of them."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from ferrule.errors import BackendError
from ferrule.plugin.hooks import PROJECT, hookspec
from ferrule.plugin.loading import contained

ENTRY_POINT = "ferrule.architectures"

_BUNDLED = "ferrule.models.bundled"


@hookspec
def ferrule_architectures() -> Mapping[str, Any]:
    """Gives, by `general.architecture`, what makes a network of `nn.Settings` and `nn.Weights`."""
    raise NotImplementedError


@hookspec
def ferrule_layouts() -> Mapping[str, Any]:
    """Gives, by the `model_type` of a `config.json`, the `Layout` of its safetensors."""
    raise NotImplementedError


@dataclass(frozen=True)
class Catalogue:
    """What the plugins give through one hook. A bundled name cannot be replaced, so the other
    plugins are imported only for a model that needs them."""

    hook: str

    def get(self, name: str) -> Any | None:
        return _bundled(self.hook).get(name) or _installed(self.hook)[0].get(name)

    def listing(self) -> str:
        """Every name, and why any plugin gave none."""
        installed, failures = _installed(self.hook)
        return ". ".join([", ".join(sorted(installed | _bundled(self.hook))), *failures])


@functools.cache
def _bundled(hook: str) -> dict[str, Any]:
    return _ask(lambda: importlib.import_module(_BUNDLED), hook)


@functools.cache
def _installed(hook: str) -> tuple[dict[str, Any], list[str]]:
    found: dict[str, Any] = {}
    failures = []
    for entry in entry_points(group=ENTRY_POINT):
        try:
            with contained(f"The plugin {entry.name} failed to load"):
                found = _ask(entry.load, hook) | found
        except BackendError as error:
            failures.append(str(error).rstrip("."))
    return found, failures


def _ask(load: Callable[[], object], hook: str) -> dict[str, Any]:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(load())
    tables = getattr(manager.hook, hook)()
    return {str(name): value for table in tables for name, value in table.items()}
