"""Finds a speech model's projector, and puts both on their devices."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ferrule.engine.devices import Devices
from ferrule.engine.offload import Offload, Split
from ferrule.engine.options import KV_TYPES, LoadOptions
from ferrule.engine.speech.model import SpeechModel
from ferrule.engine.speech.parts import is_projector, read_parts
from ferrule.engine.speech.stages import DECODER, ENCODER, Stages
from ferrule.errors import InputError, ModelError
from ferrule.plugin import DeviceInfo
from ferrule.scheduler import Scheduler
from ferrule.weights import Checkpoint, read_metadata
from ferrule.weights.source import open_projector


def load_speech(devices: Devices, checkpoint: Checkpoint, options: LoadOptions) -> SpeechModel:
    for name in ("lora", "speculate", "draft"):
        if getattr(options, name):
            raise InputError(f"{name} is for text, and {checkpoint.path} is a speech model.")
    parts = read_parts(checkpoint, _projector(checkpoint, options))
    offload = Offload(devices, checkpoint.tensors, options)
    shares = devices.shares or [1] * len(devices.split)
    split = Split.shared(devices.split, shares, offload.offloaded)
    of_backbone, last, codec = (
        offload.homes(split),
        offload.runs(split)[-1][0],
        offload.mmproj(split),
    )

    def home(name: str, looked_up: bool) -> DeviceInfo | None:
        return codec if name.startswith(("a.", DECODER, ENCODER)) else of_backbone(name, looked_up)

    scheduler = Scheduler(devices.registry, last, options.for_devices, options.strict, home)
    with scheduler.closed_on_error():
        return SpeechModel(checkpoint, parts, Stages(parts, scheduler, KV_TYPES[options.kv_type]))


def _projector(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint:
    source, path = options.mmproj, checkpoint.path
    if source is False:
        raise InputError(f"{path} is a speech model, which makes no sound without its projector.")
    if source is None or source is True:
        source = checkpoint.companion or _beside(path)
    if (projector := open_projector(source)) is None:
        raise ModelError(f"{source} holds no projector. Give the mmproj file of {path}.")
    return projector


def _beside(path: Path) -> Path:
    """The one that is named after the model, or else the only one of its kind."""
    found = []
    for other in sorted(path.parent.glob("*mmproj*.gguf")):
        if other.name == f"mmproj-{path.name}":
            return other
        with contextlib.suppress(ModelError):
            found += [other] * is_projector(read_metadata(other))
    if len(found) != 1:
        raise ModelError(
            f"{path} is a speech model, which needs its projector, and there "
            f"{'are several' if found else 'is none'} beside it. Give that file as mmproj."
        )
    return found[0]
