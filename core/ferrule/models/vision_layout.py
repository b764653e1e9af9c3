"""What the layouts of picture encoders share: the image processor's settings, and usual layers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ferrule.weights.rules import Linear, Parameter, Rule
from ferrule.weights.settings import Settings

_MOST_LAYERS = 4096
_BICUBIC = 3
_USUAL_STEPS = {"do_resize": True, "do_rescale": True, "resample": _BICUBIC}


def require(config: Settings, values: Mapping[str, Any]) -> None:
    """For keys that change the arithmetic, and have one value that the encoder can express."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise config.unsupported(key, f"Only {value!r} is.")


def layer_count(config: Settings, key: str, default: int | None = None) -> int:
    if (count := config.count(key, default)) > _MOST_LAYERS:
        raise config.invalid(key, f"at most {_MOST_LAYERS}")
    return count


def level_keys(processor: Settings, mean: float, deviation: float) -> dict[str, Any]:
    """Of a processor that resizes bicubically. The arguments hold where it does not say."""
    require(processor, _USUAL_STEPS)
    if abs(processor.real("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        raise processor.unsupported("rescale_factor", "Only 1/255 is.")
    levels = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    if processor.flag("do_normalize", processor.get("normalize", True)):
        usual = {"image_mean": [mean] * 3, "image_std": [deviation] * 3}
        levels = {key: processor.get(key, value) for key, value in usual.items()}
    return {f"vision.{key}": value for key, value in levels.items()}


def tower_keys(layers: int, width: int, heads: int, patch: int, eps: float) -> dict[str, Any]:
    return {
        "vision.block_count": layers,
        "vision.embedding_length": width,
        "vision.attention.head_count": heads,
        "vision.patch_size": patch,
        "vision.attention.layer_norm_epsilon": eps,
    }


def layer_norm(source: str, target: str, width: int) -> list[Rule]:
    return [Parameter(f"{source}.{x}", f"{target}.{x}", (width,)) for x in ("weight", "bias")]


def biased(source: str, target: str, rows: int, columns: int) -> Rule:
    return Linear(source, target, rows, columns, biased=True)
