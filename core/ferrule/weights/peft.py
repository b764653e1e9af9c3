"""Reads a PEFT folder as an adapter in GGUF's terms."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir.dtypes import F32, Array
from ferrule.ir.weight import Weight
from ferrule.weights.adapter import Adapter, Pair, check_adapter
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.factors import as_stored
from ferrule.weights.mapping import FETCH_AGAIN
from ferrule.weights.routes import Factors, Routes
from ferrule.weights.safetensors_file import read_file
from ferrule.weights.settings import Settings, read_settings
from ferrule.weights.shelf import FLOATS

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_UNSUPPORTED = (
    *("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
"""With any of these, an adapter is more than a low-rank term for each matrix."""
_CHANGES_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga", "astra"
_MERGE = "Merge it with peft's merge_and_unload(), and load the model that this gives."
_HALF = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<table>[AB]))")


def read_peft(folder: Path, base: Checkpoint) -> Adapter:
    config = _config(folder)
    modules = _modules(folder / WEIGHTS)
    routes = Routes(base, [f"{module}.weight" for module in modules])
    matched = []
    for module, (a, b) in modules.items():
        if not (matches := routes.of(module, a, b)):
            raise ModelError(
                f"{folder} adapts {module}, with shapes {list(a.shape)} and {list(b.shape)}, which "
                f"has no place in {base.path}. Load it with the model that it was trained on."
            )
        matched += matches
    alphas, found = _alphas(config, {key for key, _, _ in matched}), []
    for key, route, (a, b) in matched:
        rank = b.shape[-1]
        scale = alphas[key] / (math.sqrt(rank) if config.flag("use_rslora") else rank)
        found.append((route, Factors(a, b * np.float32(scale))))
    pairs = {
        name: Pair(_weight(f"{name}.lora_a", a), _weight(f"{name}.lora_b", b), 1.0)
        for name, (a, b) in as_stored(found, routes.shapes, base).items()
    }
    return check_adapter(Adapter(folder, pairs), base)


def _config(folder: Path) -> Settings:
    if not (folder / CONFIG).exists():
        raise ModelError(
            f"{folder} has no {CONFIG}, so it is not a PEFT adapter. For a GGUF, name the file."
        )
    config = read_settings(folder / CONFIG)
    if config.get("peft_type") != "LORA":
        raise config.unsupported("peft_type", "Only 'LORA' is.")
    for key in filter(config.get, _UNSUPPORTED):
        raise config.unsupported(key, _MERGE)
    if config.get("bias", "none") != "none":
        raise config.unsupported("bias", _MERGE)
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise config.unsupported("init_lora_weights", f"It changes the base's weights. {_MERGE}")
    return config


def _modules(path: Path) -> dict[str, Factors]:
    if not path.exists():
        pickled = path.with_suffix(".bin").exists()
        cure = "A .bin is a pickle, and is not read: save it again." if pickled else FETCH_AGAIN
        raise ModelError(f"{path.parent} is missing its weights file {path.name}. {cure}")
    halves: dict[str, dict[str, Array]] = defaultdict(dict)
    for weight in read_file(path):
        if ".base_layer." in weight.name and ".lora_" not in weight.name:
            continue  # peft saves a frozen table beside its adapter.
        if not (name := _HALF.fullmatch(weight.name.removeprefix("base_model.model."))):
            raise ModelError(f"{path} has tensor {weight.name}, which is no LoRA's. {_MERGE}")
        if weight.dtype not in FLOATS or len(weight.shape) != 2 or not weight.nbytes:
            raise ModelError(f"{path}: tensor {weight.name} is no matrix of floats. {_MERGE}")
        halves[name["module"]][name["linear"] or name["table"]] = weight.values()
    for module, pair in halves.items():
        if len(pair) < 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise ModelError(
                f"{path}: {module} needs a lora_A and a lora_B of one rank. Save it again."
            )
    return {module: Factors(pair["A"], pair["B"]) for module, pair in halves.items()}


def _alphas(config: Settings, keys: Collection[str]) -> dict[str, float]:
    """By the first pattern that matches the end of each key. A rank needs no such search through
    `rank_pattern`, since the shapes tell it."""
    # There may be a pattern for every module, so one that is a plain name is looked up.
    by_ending = defaultdict(list)
    for key in keys:
        for dots in range(key.count(".") + 1):
            by_ending[key.split(".", dots)[-1]].append(key)
    patterns, alphas = config.section("alpha_pattern"), dict[str, float]()
    for pattern in patterns.values:
        for key in by_ending.get(pattern) or _matching(pattern, keys, config):
            if key not in alphas:
                alphas[key] = patterns.real(pattern)
    return {key: alphas.get(key) or config.real("lora_alpha", 8) for key in keys}


def _matching(pattern: str, keys: Collection[str], config: Settings) -> list[str]:
    try:
        return list(filter(re.compile(rf"(?:.*\.)?(?:{pattern})").fullmatch, keys))
    except (re.error, OverflowError, RecursionError):
        raise config.invalid("alpha_pattern", "a map from regular expressions") from None


def _weight(name: str, values: Array) -> Weight:
    return Weight(name, F32, values.shape, F32.encode(values))
