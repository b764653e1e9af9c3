"""Decides all that the output will hold, before any of it is computed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from ferrule.convert.mixes import FALLBACKS, Mix, Place
from ferrule.convert.sources import Source
from ferrule.errors import InputError
from ferrule.ir.dtypes import BY_GGUF_ID, I32, MXFP4
from ferrule.weights.adapter import HEAD
from ferrule.weights.gguf_writer import type_keys
from ferrule.weights.pieces import SourceTensor
from ferrule.weights.precision import stays_exact

# Only what is known to be a plain matrix product, or a table of embeddings, is quantized.
_MATRIX = re.compile(
    r"(?:(?P<top>token_embd|output)|per_layer_token_embd|blk\.(?P<layer>\d{1,9})\.(?P<role>"
    r"attn_(?:q|k|v|qkv|qkv_gate|gate|output)|ffn_(?:gate|up|gate_up|down)|inp_gate|proj"
    r"|ssm_(?:out|alpha|beta|beta_alpha)|nextn\.(?:eh_proj|embed_tokens|shared_head_head)"
    r")(?P<kind>_exps|_shexp)?)\.weight"
)
_ROLES = {
    "attn_qkv": "attn_v",
    "attn_qkv_gate": "attn_v",
    "nextn.shared_head_head": "output",
    **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_beta_alpha"), "ssm_gates"),
}
"""Those that take another's type."""
_KEPT = "per_layer_model_proj.weight"
"""Every layer of Gemma 4 depends on it, and llama.cpp leaves it alone."""
# These describe how the source's files were laid out or quantized.
_STALE = ("split.", "general.alignment", "quantize.", "ferrule.cache.")


@dataclass(frozen=True)
class Output:
    tensor: SourceTensor
    kind: Type

    @property
    def nbytes(self) -> int:
        return BY_GGUF_ID[self.kind].nbytes(self.tensor.shape)


@dataclass(frozen=True)
class Plan:
    source: str
    path: Path
    mix: Mix
    metadata: Mapping[str, Any]
    outputs: Sequence[Output]
    warnings: Sequence[str]

    @property
    def shares(self) -> dict[str, float]:
        """Each type's share of the tensors' bytes, the largest first."""
        sizes: Counter[str] = Counter()
        for output in self.outputs:
            sizes[output.kind.name] += output.nbytes
        return {name: size / sizes.total() for name, size in sizes.most_common()}


def make_plan(source: Source, mix: Mix, path: Path) -> Plan:
    if path.exists() and any(file.exists() and path.samefile(file) for file in source.files):
        raise InputError(f"{path} is the model that is being converted. Write to another file.")
    tied = all(tensor.name != HEAD for tensor in source.tensors)
    outputs, narrow, unknown = [], 0, []
    for tensor in source.tensors:
        if wanted := _wanted_type(tensor, source.metadata, mix, tied):
            kind = _fitting_type(wanted, tensor.shape[-1])
            narrow += kind.name != wanted
        elif stays_exact(tensor.name, tensor.shape) and tensor.dtype is not I32:
            kind = Type.F32
        else:
            kind = Type(tensor.dtype.gguf_id)
            unknown += [] if tensor.name == _KEPT else [tensor]
        outputs.append(Output(tensor, kind))

    values = {**source.metadata, **source.packed}
    metadata = {key: value for key, value in values.items() if not key.startswith(_STALE)}
    metadata |= type_keys(mix.name)
    warnings = [*source.warnings, *_warnings(source, outputs, narrow, unknown)]
    return Plan(source.name, path, mix, metadata, outputs, warnings)


def _wanted_type(
    tensor: SourceTensor, metadata: Mapping[str, Any], mix: Mix, tied: bool
) -> str | None:
    name = _MATRIX.fullmatch(tensor.name)
    if name is None or len(tensor.shape) == 1:
        return None
    if name["kind"] == "_exps" and tensor.dtype is MXFP4:  # gpt-oss was trained with these bits.
        return "MXFP4"
    role = "output" if name["top"] and tied else name["top"] or name["role"] or "token_embd"

    def count(key: str, default: int) -> int:
        value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
        value = value[0] if isinstance(value, list) and value else value  # One for each layer.
        return value if type(value) is int and value > 0 else default

    heads = count("attention.head_count", 1)
    place = Place(
        layer=int(name["layer"] or 0),
        layers=count("block_count", 1),
        heads_per_kv_head=heads // count("attention.head_count_kv", heads),
        experts=count("expert_count", 0),
    )
    return mix.choose(_ROLES.get(role, role), place)


def _fitting_type(wanted: str, width: int) -> Type:
    kinds = (Type[name] for name in (wanted, FALLBACKS.get(wanted, wanted), "F16"))
    return next(kind for kind in kinds if width % BY_GGUF_ID[kind].block == 0)


def _warnings(
    source: Source, outputs: Sequence[Output], narrow: int, unknown: Sequence[SourceTensor]
) -> Iterator[str]:
    lossy = {
        dtype.name.upper()
        for output in outputs
        if (dtype := output.tensor.dtype).quantized and dtype.gguf_id != output.kind
    }
    if lossy:
        yield (
            f"{source.name} is already quantized ({', '.join(sorted(lossy))}), and the output "
            "keeps that error besides its own. Convert the safetensors or an F16 file if you can."
        )
    if narrow:
        yield (
            f"{narrow} of {len(outputs)} tensors have rows that are not whole blocks of their "
            "type, and take a larger type with smaller blocks."
        )
    if unknown:
        yield (
            f"{len(unknown)} of {len(outputs)} tensors, such as {unknown[0].name!r}, are not known "
            "to be safe to quantize, and keep their type."
        )
