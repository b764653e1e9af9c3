"""A model's metadata and tensors in GGUF's terms, whatever they were read from."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferrule.ir.weight import Weight


@dataclass(frozen=True)
class Checkpoint:
    """The files stay mapped for as long as any of the tensors is referred to."""

    path: Path
    """The GGUF file, its first shard, or the folder of safetensors."""
    metadata: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Weight] = field(repr=False)
    companion: Path | None = None
    """Where its projector is, if it may come with one: its folder, or its repository's mmproj."""

    def digest(self) -> str:
        """Of every byte of its weights, and of the settings that say how they are used."""
        metadata = self.metadata
        prefix = f"{metadata['general.architecture']}."
        settings = {key: value for key, value in metadata.items() if key.startswith(prefix)}
        return digest_of(json.dumps(settings, sort_keys=True, default=str), self.tensors)

    @property
    def file_type(self) -> str:
        """The quantization's usual name, such as "Q4_K - Medium"."""
        stated = self.metadata.get("general.file_type")
        if isinstance(stated, int) and stated in _FILE_TYPES:
            return _FILE_TYPES[stated]
        # Norms and biases are F32 in every file, so only matrices have a vote.
        matrices = [weight for weight in self.tensors.values() if len(weight.shape) > 1]
        votes = Counter(weight.dtype.name.upper() for weight in matrices or self.tensors.values())
        if not votes:
            return "unknown"
        commonest = votes.most_common(1)[0][0]
        return f"(guessed) {_GUESSES.get(commonest, commonest)}"


def digest_of(text: str, tensors: Mapping[str, Weight]) -> str:
    digest = hashlib.sha256(text.encode(errors="replace"))
    for name, weight in sorted(tensors.items()):
        digest.update(json.dumps([name, weight.dtype.name, weight.shape]).encode())
        digest.update(weight.data.data)
        weight.evict()
    return digest.hexdigest()


_GUESSES = {"F32": "all F32", "Q4_K": "Q4_K - Medium", "Q5_K": "Q5_K - Medium"}

_FILE_TYPES = {
    0: "all F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K - Medium",
    11: "Q3_K - Small",
    12: "Q3_K - Medium",
    13: "Q3_K - Large",
    14: "Q4_K - Small",
    15: "Q4_K - Medium",
    16: "Q5_K - Small",
    17: "Q5_K - Medium",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K - Small",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4 MoE",
    39: "NVFP4",
}
