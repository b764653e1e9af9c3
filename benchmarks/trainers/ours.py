"""Ferrule's side."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ferrule.engine.devices import choose_devices
from ferrule.engine.options import LoadOptions
from ferrule.scheduler import registry
from ferrule.train.learner import Learner
from ferrule.train.recipe import Recipe
from ferrule.weights import open_checkpoint


def learner(path: Path, threads: int, backend: str = "cpu", **recipe: Any) -> Learner:
    options = LoadOptions(threads=threads, strict=True)
    devices = choose_devices(registry.installed(), backend, options)
    return Learner(open_checkpoint(path), devices, options, Recipe(**recipe))
