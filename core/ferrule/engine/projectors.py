"""The encoder of pictures that a load's options ask for, if it suits its model."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ferrule import ir
from ferrule.engine.options import File, LoadOptions
from ferrule.errors import InputError, ModelError
from ferrule.ir import Graph
from ferrule.models.registry import find_projector, knows_projector
from ferrule.nn import Encoder, Network, Settings, Weights
from ferrule.nn.tracing import refuse_unused, tracing
from ferrule.nn.vision import Projector
from ferrule.weights import Checkpoint
from ferrule.weights.source import companion_of, open_projector

_AUDIO = "a.", "mm.a."
"""How the names of an encoder of sound start, which may share the file."""


@dataclass(frozen=True)
class Sight:
    """A projector that fits its model. It takes no memory, so a fit can measure it."""

    checkpoint: Checkpoint
    projector: Projector
    largest: Mapping[Hashable, Graph]

    @property
    def width(self) -> int:
        return next(iter(self.largest.values())).outputs["rows"].width


def choose_projector(model: Checkpoint, network: Encoder, options: LoadOptions) -> Sight | None:
    found = _open(model.companion, options.mmproj)
    if found is None:
        if options.mmproj is True:
            raise InputError(
                f"mmproj=True, and {model.path} comes with no projector. Name its mmproj file."
            )
        return None
    try:
        sight = Sight(found, *trace_projector(found, model))
    except ModelError as error:
        raise _with_way_out(error, options.mmproj) from None
    width = network.embed(ir.input("tokens", [1], ir.I32)).width
    if not isinstance(network, Network):
        raise misfit(found, model, "that is an encoder, which answers nothing")
    if sight.width != width:
        problem = f"its rows are {sight.width:,} wide, and the model's embeddings {width:,}"
        raise misfit(found, model, problem)
    return sight


def sees(source: File, mmproj: File | bool | None) -> bool:
    """Whether a load would have a projector. It reads only headers, and asks no hub."""
    try:
        return _open(companion_of(source), mmproj) is not None
    except ModelError:
        return False


def misfit(projector: Checkpoint, model: Checkpoint, problem: str) -> ModelError:
    return ModelError(
        f"The projector {projector.path} does not fit {model.path}: {problem}. Give the mmproj "
        "that was published with this model."
    )


def projector_type(metadata: Mapping[str, object]) -> object:
    """A file with two encoders names each one's."""
    keys = (f"clip.{kind}projector_type" for kind in ("vision.", "", "gen.audio."))
    return next(filter(None, map(metadata.get, keys)), None)


def run_graph(projector: Projector, key: Hashable) -> Graph:
    return Graph({"rows": projector.graph(key)})


def trace_projector(
    checkpoint: Checkpoint, model: Checkpoint
) -> tuple[Projector, dict[Hashable, Graph]]:
    """With its largest graphs, which show its settings and tensors to fit together."""
    metadata, kind = checkpoint.metadata, projector_type(checkpoint.metadata)
    with tracing(f"Cannot run {checkpoint.path} as a projector"):
        if metadata.get("general.architecture") != "clip":
            raise ModelError("it is no mmproj file")
        if not metadata.get("clip.has_vision_encoder"):
            raise ModelError("it has no encoder of pictures")
        weights = Weights({n: w for n, w in checkpoint.tensors.items() if not n.startswith(_AUDIO)})
        text = Settings(model.metadata, model.metadata["general.architecture"])
        projector = find_projector(kind)(Settings(metadata, "clip"), weights, text)
        graphs = {key: run_graph(projector, key) for key in projector.largest}
        refuse_unused(weights.unused(), kind)
    return projector, graphs


def _open(companion: File | None, mmproj: File | bool | None) -> Checkpoint | None:
    """One that nobody asked for, and that is of an unknown type, leaves a model that reads text."""
    if isinstance(mmproj, str | os.PathLike):
        if (found := open_projector(mmproj)) is None:
            raise ModelError(f"The folder {mmproj} has no encoder of pictures that Ferrule runs.")
        return found
    try:
        found = None if mmproj is False or companion is None else open_projector(companion)
    except ModelError as error:
        raise _with_way_out(error, mmproj) from None
    return found if found and (mmproj or knows_projector(projector_type(found.metadata))) else None


def _with_way_out(error: ModelError, mmproj: object) -> ModelError:
    return error if mmproj else ModelError(f"{error} mmproj=False loads the model for text alone.")
