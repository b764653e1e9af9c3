"""Presents a Hugging Face folder as the checkpoint that converting it to GGUF would give."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ferrule.errors import ModelError
from ferrule.ir.dtypes import BF16, F16, F32, MXFP4
from ferrule.ir.weight import Weight
from ferrule.plugin.architectures import Catalogue
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.layout import Layout
from ferrule.weights.pieces import SourceTensor
from ferrule.weights.pooling_config import pooling_keys
from ferrule.weights.precision import stays_exact
from ferrule.weights.rules import Rule
from ferrule.weights.safetensors_file import read_safetensors
from ferrule.weights.settings import Settings, read_settings
from ferrule.weights.shelf import Shelf
from ferrule.weights.tokenizer_config import tokenizer_metadata

CONFIG = "config.json"
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"

_LAYOUTS = Catalogue("ferrule_layouts")
_FILE_TYPES = {F32: 0, F16: 1, BF16: 32, MXFP4: 38}
_OF_THE_WRAPPER = "model_type", "quantization_config", "tie_word_embeddings", "eos_token_id"
"""The keys that a multimodal model's config decides for its `text_config`."""


@dataclass(frozen=True)
class Conversion:
    """A checked folder, none of whose tensors has been converted yet."""

    metadata: Mapping[str, Any]
    tensors: tuple[SourceTensor, ...]


def open_folder(folder: Path, name: str) -> Checkpoint:
    return _opened(folder, plan_conversion(folder, name))


def open_tower(folder: Path, name: str) -> Checkpoint | None:
    """The folder's encoder of pictures, as the mmproj file that converting it would give."""
    conversion = plan_tower(folder, name)
    return _opened(folder, conversion) if conversion else None


def _opened(folder: Path, conversion: Conversion) -> Checkpoint:
    tensors = {tensor.name: tensor.weight() for tensor in conversion.tensors}
    return Checkpoint(folder, MappingProxyType(conversion.metadata), MappingProxyType(tensors))


def read_config(folder: Path) -> tuple[Settings, Layout]:
    """The config of the folder's text model with its defaults filled in, if it can be run."""
    if not (folder / CONFIG).exists():
        files = sorted(folder.glob("*.gguf"))
        advice = f"For a GGUF, name the file, such as {files[0]}." if files else ""
        if (folder / "adapter_config.json").exists():
            advice = "It is a PEFT adapter: load its base model, and give the folder as lora."
        raise ModelError(f"{folder} has no {CONFIG}, so it is not a model. {advice}".strip())
    config = read_settings(folder / CONFIG)
    layout: Layout | None = _LAYOUTS.get(str(config.get("model_type")))
    if layout is None:
        known = _LAYOUTS.listing()
        raise config.unsupported("model_type", f"The types for safetensors are: {known}.")
    wrapped = "language_config" if config.get("language_config") else "text_config"
    if (text := config.section(wrapped)).values:
        stated = [key for key in _OF_THE_WRAPPER if config.get(key) is not None]
        config = text.updated({key: config.get(key) for key in stated})
    config = Settings(config.path, {**layout.defaults, **config.values})
    if config.get("quantization_config"):
        method = config.section("quantization_config").get("quant_method", "unknown method")
        if method != layout.quantization:
            raise ModelError(
                f"{config.path} has a quantization_config ({method}), which is not supported. "
                "Use the unquantized model, or a GGUF."
            )
    for key, allowed in layout.only.items():
        if config.get(key, allowed[0]) not in allowed:
            raise config.unsupported(key, f"Only {allowed[0]!r} is.")
    return config, layout


def plan_conversion(folder: Path, name: str) -> Conversion:
    config, layout = read_config(folder)
    stored = read_safetensors(folder)
    table = layout.table(config, stored.keys())
    tensors = _applied(table.rules, folder, stored, f"{config.get('model_type')} model")
    keys = {**table.keys, **pooling_keys(folder)}
    metadata = {
        "general.architecture": layout.architecture,
        **_general(name, tensors),
        **{f"{layout.architecture}.{key}": value for key, value in keys.items()},
        **({"tokenizer.chat_template": table.template} if table.template else {}),
        **tokenizer_metadata(folder, config),
        **{f"tokenizer.ggml.{key}": value for key, value in table.tokenizer.items()},
    }
    return Conversion(metadata, tensors)


def plan_tower(folder: Path, name: str) -> Conversion | None:
    if (tower := read_config(folder)[1].tower) is None:
        return None
    stored = {n: w for n, w in read_safetensors(folder).items() if n.startswith(tower.prefixes)}
    if not stored:
        return None
    table = tower.table(read_settings(folder / CONFIG), _processor(folder), stored.keys())
    tensors = _applied(table.rules, folder, stored, "encoder of pictures")
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        **_general(name, tensors),
        "clip.has_vision_encoder": True,
        "clip.projector_type": tower.projector,
        **{f"clip.{key}": value for key, value in table.keys.items()},
    }
    return Conversion(metadata, tensors)


def _applied(
    rules: Iterable[Rule], folder: Path, stored: Mapping[str, Weight], what: str
) -> tuple[SourceTensor, ...]:
    shelf = Shelf.of(folder, stored)
    tensors = tuple(tensor for rule in rules for tensor in rule.apply(shelf))
    # Old checkpoints saved rope's frequencies, which transformers recomputes too.
    left = stored.keys() - shelf.taken
    if extra := [name for name in left if not name.endswith("rotary_emb.inv_freq")]:
        raise ModelError(
            f"{folder} has tensor {min(extra)}, which has no place in the {what} that its "
            f"{CONFIG} describes."
        )
    return tensors


def _processor(folder: Path) -> Settings:
    """The image processor's settings, which newer folders keep inside the whole processor's."""
    own, whole = (read_settings(folder / name) for name in PROCESSOR_FILES)
    inner = whole.section("image_processor")
    values = {**own.values, **whole.values, **inner.values}
    return Settings(whole.path if inner.values else own.path, values)


def _general(name: str, tensors: Sequence[SourceTensor]) -> dict[str, Any]:
    types = Counter(t.dtype for t in tensors if not stays_exact(t.name, t.shape))
    main = MXFP4 if MXFP4 in types else max(types, key=types.__getitem__, default=F32)
    return {
        # A folder's name may hold bytes that are not UTF-8, and metadata may not.
        "general.name": os.fsencode(name).decode(errors="replace"),
        "general.file_type": _FILE_TYPES[main],
    }
