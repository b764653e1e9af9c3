"""The front door: load a model, list devices, or compile a graph of your own."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ferrule.engine.graphs import load_network
from ferrule.engine.loop import Engine
from ferrule.engine.model import Model, ModelInfo, TensorInfo
from ferrule.engine.options import CompileOptions, LoadOptions, parse
from ferrule.engine.results import Piece, Result, Stats
from ferrule.errors import InputError
from ferrule.ir import Graph
from ferrule.plugin import DeviceInfo, DeviceOptions, registry
from ferrule.scheduler import CompiledGraph, Placement, Remark, Scheduler
from ferrule.weights import open_checkpoint

__all__ = [
    "CompiledGraph",
    "DeviceInfo",
    "Model",
    "ModelInfo",
    "Piece",
    "Placement",
    "Remark",
    "Result",
    "Stats",
    "TensorInfo",
    "compile",
    "devices",
    "load",
]


def devices() -> list[DeviceInfo]:
    """The devices of every usable backend. `ferrule devices` also says why others are not."""
    return registry.installed().devices()


def load(source: str | os.PathLike[str], backend: str = "auto", **options: Any) -> Model:
    """Loads a GGUF file, a folder of safetensors or a hub name onto a backend or a device id."""
    parsed = parse(LoadOptions, options)
    with _scheduler(backend, parsed) as scheduler:
        checkpoint = open_checkpoint(source, quantize=parsed.quantize, progress=parsed.progress)
        return Model(checkpoint, Engine(load_network(checkpoint), scheduler, parsed))


def compile(graph: Graph, backend: str = "auto", **options: Any) -> CompiledGraph:
    """Compiles a graph from `ferrule.ir`. Options: `threads`, `strict`, `deterministic`."""
    if not isinstance(graph, Graph):
        raise InputError(f"compile takes an ir.Graph, not {type(graph).__name__}.")
    with _scheduler(backend, parse(CompileOptions, options)) as scheduler:
        return CompiledGraph(graph, scheduler)


@contextlib.contextmanager
def _scheduler(backend: str, options: CompileOptions) -> Iterator[Scheduler]:
    """A scheduler that is closed again if setting up on it fails."""
    found = registry.installed()
    device = DeviceOptions(options.threads, options.deterministic)
    scheduler = Scheduler(found, found.select(backend), device, options.strict)
    try:
        yield scheduler
    except BaseException:
        scheduler.close()
        raise
