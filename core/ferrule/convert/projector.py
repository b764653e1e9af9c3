"""Plans the mmproj file of a folder's encoder of pictures."""

from __future__ import annotations

import re
from pathlib import Path

from gguf import GGMLQuantizationType as Type

from ferrule.convert.mixes import Mix
from ferrule.convert.plan import Output, Plan
from ferrule.convert.sources import locate
from ferrule.errors import InputError, ModelError
from ferrule.ir.dtypes import BY_GGUF_ID
from ferrule.weights.conversion import plan_tower
from ferrule.weights.gguf_writer import type_keys
from ferrule.weights.pieces import SourceTensor

TYPES = "f16", "bf16", "q8_0"
"""An encoder is small beside its model, and loses much in fewer bits."""
_LOOKED_UP = re.compile(r"embd|\.pos_")
"""Tables, which llama.cpp adds and resizes in F32."""


def plan_projector(source: str, mix: Mix, path: Path, *, progress: bool) -> Plan:
    if mix.name not in TYPES:
        raise InputError(f"A projector's type is one of {', '.join(TYPES)}, and not {mix.name}.")
    folder, name = locate(source, progress=progress)
    if not folder.is_dir() or (tower := plan_tower(folder, name)) is None:
        raise ModelError(
            f"{source} is no folder of safetensors with an encoder of pictures that Ferrule runs. "
            "Leave out --mmproj."
        )
    metadata = {**tower.metadata, **type_keys(mix.name)}
    outputs = [Output(tensor, _type(tensor, Type[mix.main])) for tensor in tower.tensors]
    return Plan(source, path, mix, metadata, outputs, ())


def _type(tensor: SourceTensor, wanted: Type) -> Type:
    if len(tensor.shape) != 2 or not tensor.name.endswith(".weight"):
        return Type.F32
    if _LOOKED_UP.search(tensor.name):
        return Type.F32
    return Type.F16 if tensor.shape[-1] % BY_GGUF_ID[wanted].block else wanted
