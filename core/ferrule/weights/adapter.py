"""A LoRA adapter, and its GGUF file in the form that llama.cpp loads."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir.dtypes import F32, I32, Array
from ferrule.ir.weight import Weight
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.gguf_file import open_gguf

TABLE, HEAD = "token_embd.weight", "output.weight"
_VERSION_KEY, _VERSION = "ferrule.adapter.version", 1
_ALPHA, _INVOCATION = "adapter.lora.alpha", "adapter.alora.invocation_tokens"


class Pair(NamedTuple):
    """It adds `scale` * b a to a matrix. For a stack of experts, both are stacks."""

    a: Weight
    """[rank, in]. For `TABLE`, whose rows are looked up, [vocabulary, rank]."""
    b: Weight
    """[out, rank]."""
    scale: float


@dataclass(frozen=True)
class Adapter:
    path: Path
    pairs: Mapping[str, Pair] = field(repr=False)
    """By the name of the base's tensor. `HEAD` names a model's head even if that is tied."""
    task_name: str = ""
    prompt_prefix: str = ""

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b, _ in self.pairs.values())

    @cached_property
    def digest(self) -> str:
        """Of all that decides its effect, and so not of its path."""
        digest = hashlib.sha256()
        for name, (a, b, scale) in sorted(self.pairs.items()):
            for half in a, b:
                digest.update(json.dumps([name, scale, half.dtype.name, half.shape]).encode())
                digest.update(half.data.data)
        return digest.hexdigest()


def write_adapter(
    path: Path, architecture: str, alpha: float, pairs: Mapping[str, tuple[Array, Array]]
) -> None:
    """`pairs` has a and b by the base tensor's full name, in the shapes of a `Pair`."""
    from ferrule.weights.gguf_writer import write_weights  # Slow to import, and loads need none.

    metadata = {
        "general.architecture": architecture,
        "general.type": "adapter",
        "adapter.type": "lora",
        _ALPHA: float(alpha),
        _VERSION_KEY: _VERSION,
    }
    weights = [
        Weight(f"{name}.lora_{half}", F32, values.shape, F32.encode(values))
        for name, pair in pairs.items()
        for half, values in zip("ab", pair, strict=True)
    ]
    write_weights(path, metadata, weights)


def read_adapter(path: Path, base: Checkpoint) -> Adapter:
    file = open_gguf(path)
    alpha = _checked_alpha(file, base)
    halves: dict[str, dict[str, Weight]] = {}
    for name, weight in file.tensors.items():
        target, _, suffix = name.rpartition(".")
        if suffix in ("lora_a", "lora_b"):
            halves.setdefault(target, {})[suffix] = weight
        elif not name.endswith("_norm.weight"):  # Extracted adapters have them; llama.cpp skips.
            raise ModelError(
                f"{path} has tensor {name}, and an adapter's names end in .lora_a or .lora_b. "
                "Convert the adapter again."
            )
    pairs = {}
    for target, found in halves.items():
        for missing in {"lora_a", "lora_b"} - found.keys():
            raise ModelError(
                f"{path} has half a pair: there is no {target}.{missing}. "
                "Convert the adapter again."
            )
        rank = max(found["lora_b"].shape[-1], 1)
        pairs[target] = Pair(found["lora_a"], found["lora_b"], alpha / rank if alpha else 1.0)
    labels = (
        file.metadata.get(f"adapter.lora.{key}", "") for key in ("task_name", "prompt_prefix")
    )
    return check_adapter(Adapter(path, pairs, *map(str, labels)), base)


def check_adapter(adapter: Adapter, base: Checkpoint) -> Adapter:
    """Gives it back if every pair suits a matrix of `base`."""
    path, cure = adapter.path, "Load it with the model that it was trained on."
    if not adapter.pairs:
        raise ModelError(f"{path} adapts no tensor. Train or convert it again.")
    for name, (a, b, _) in adapter.pairs.items():
        matrix = base.tensors.get(name) or (base.tensors.get(TABLE) if name == HEAD else None)
        if matrix is None:
            raise ModelError(f"{path} adapts {name}, which {base.path} does not have. {cure}")
        shape = matrix.shape if matrix.shape[1:] else (1, *matrix.shape)
        (*stack, rows, columns), rank = shape, max(b.shape[-1], 1)
        wanted = (*stack, rank, columns), (*stack, rows, rank)
        if name == TABLE:
            wanted = (rows, rank), (columns, rank)
        if (a.shape, b.shape) != wanted:
            raise ModelError(
                f"{path}: the pair for {name} has shapes {list(a.shape)} and {list(b.shape)}, and "
                f"{base.path} needs {list(wanted[0])} and {list(wanted[1])}. {cure}"
            )
        # A scale of 0 would not hide a NaN from the requests that do without this adapter.
        if any(half.dtype is I32 or not np.isfinite(half.values()).all() for half in (a, b)):
            raise ModelError(
                f"{path}: the pair for {name} holds NaN, infinity or integers. Its training "
                "probably diverged; use an earlier checkpoint."
            )
    return adapter


def _checked_alpha(file: Checkpoint, base: Checkpoint) -> float:
    path, get = file.path, file.metadata.get
    for key, wanted in ("general.type", "adapter"), ("adapter.type", "lora"):
        if get(key) != wanted:
            raise ModelError(
                f"{path} is no LoRA adapter: its {key} is {get(key)!r:.40}, not {wanted!r}. "
                "Give a GGUF adapter or a PEFT folder."
            )
    if (version := get(_VERSION_KEY, _VERSION)) != _VERSION:
        raise ModelError(f"{path} has adapter format version {version!r:.20}. Upgrade Ferrule.")
    if (own := get("general.architecture")) != (
        theirs := base.metadata.get("general.architecture")
    ):
        raise ModelError(
            f"{path} is an adapter for the architecture {own!r:.40}, and {base.path} is "
            f"{theirs!r:.40}. Load it with the model that it was trained on."
        )
    if get(_INVOCATION):
        raise ModelError(
            f"{path} is an activated LoRA (it has {_INVOCATION}), which is not supported. "
            "Use an adapter that applies to every token."
        )
    if type(alpha := get(_ALPHA, 0.0)) not in (int, float) or not math.isfinite(alpha):
        raise ModelError(f"{path}: {_ALPHA} is {alpha!r:.40}, not a number. Convert it again.")
    return float(alpha)
