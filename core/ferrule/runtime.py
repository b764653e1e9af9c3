"""The front door: load a model, list devices, or compile a graph of your own."""

from __future__ import annotations

import os
from typing import Unpack

from ferrule.engine.devices import choose_devices
from ferrule.engine.fit import fit
from ferrule.engine.info import ModelInfo, TensorInfo
from ferrule.engine.keywords import CompileKeywords, LoadKeywords
from ferrule.engine.logprobs import Logprob
from ferrule.engine.loop import Engine
from ferrule.engine.model import Model
from ferrule.engine.options import CompileOptions, LoadOptions, parse
from ferrule.engine.results import Piece, Result, Stats
from ferrule.engine.stream import Stream
from ferrule.errors import InputError
from ferrule.ir import Graph
from ferrule.media.sound import Sound
from ferrule.models.registry import SPEAKS
from ferrule.plugin import DeviceInfo
from ferrule.scheduler import CompiledGraph, Placement, Remark, Scheduler, registry
from ferrule.text import ToolCall, ToolCallPiece
from ferrule.weights import open_checkpoint

__all__ = [
    "CompiledGraph",
    "DeviceInfo",
    "Logprob",
    "Model",
    "ModelInfo",
    "Piece",
    "Placement",
    "Remark",
    "Result",
    "Sound",
    "Stats",
    "Stream",
    "TensorInfo",
    "ToolCall",
    "ToolCallPiece",
    "compile",
    "devices",
    "load",
]


def devices() -> list[DeviceInfo]:
    """The devices of every usable backend. `ferrule devices` also says why others are not."""
    return registry.installed().devices()


def load(
    source: str | os.PathLike[str], backend: str = "auto", **options: Unpack[LoadKeywords]
) -> Model:
    """Loads a GGUF file, a folder of safetensors or a hub name onto a backend or a device id.

    The usual options are `context`, `threads`, `gpu_layers`, `kv_type`, `quantize` and `lora`.
    """
    parsed = parse(LoadOptions, options)
    # First, so that a mistyped backend costs no download.
    chosen = choose_devices(registry.installed(), str(backend), parsed)
    checkpoint = open_checkpoint(
        source, quantize=parsed.quantize, progress=parsed.progress, mmproj=parsed.mmproj
    )
    if checkpoint.metadata.get("general.architecture") == SPEAKS:
        from ferrule.engine.speech.loading import load_speech  # Text has no need of it.

        return load_speech(chosen, checkpoint, parsed)
    fitted = fit(chosen, checkpoint, parsed)
    with fitted.scheduler.closed_on_error() as scheduler:
        fitted.check()
        engine = Engine(
            fitted.network, fitted.survey.drafter, scheduler, fitted.options, fitted.seeing
        )
        return Model(checkpoint, engine, fitted.chosen)


def compile(
    graph: Graph, backend: str = "auto", **options: Unpack[CompileKeywords]
) -> CompiledGraph:
    """Compiles a graph from `ferrule.ir`."""
    if not isinstance(graph, Graph):
        raise InputError(f"compile takes an ir.Graph, not {type(graph).__name__}.")
    parsed, found = parse(CompileOptions, options), registry.installed()
    scheduler = Scheduler(found, found.select(backend), parsed.for_devices, parsed.strict)
    with scheduler.closed_on_error():
        return CompiledGraph(graph, scheduler)
