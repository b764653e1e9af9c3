"""A model's adapters as requests choose among them. It holds none of their weights."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ferrule.engine.conditions import Conditions
from ferrule.engine.options import Scales, adapter_scales
from ferrule.errors import InputError


class Loaded(NamedTuple):
    path: Path
    scale: float
    digest: str
    nbytes: int
    task_name: str
    prompt_prefix: str


@dataclass(frozen=True)
class Roster:
    adapters: tuple[Loaded, ...] = ()

    def conditions(self, lora: Scales | None) -> Conditions:
        """None means the scales of the load. Otherwise an adapter that is not named is off."""
        count = len(self.adapters)
        if (chosen := adapter_scales(lora)) is None:
            chosen = dict(enumerate(adapter.scale for adapter in self.adapters))
        for id in chosen.keys() - range(count):
            loaded = f"the ids are 0 to {count - 1}" if count else "the model was loaded with none"
            raise InputError(f"lora gives a scale for adapter {id}, and {loaded}.")
        scales = tuple(chosen.get(id, 0.0) for id in range(count))
        stamp = effect((adapter.digest, scale) for adapter, scale in self.active(scales))
        return Conditions(scales, ((0, stamp),) if stamp else ())

    def active(self, scales: Iterable[float]) -> list[tuple[Loaded, float]]:
        return [pair for pair in zip(self.adapters, scales, strict=False) if pair[1]]


def effect(active: Iterable[tuple[str, float]]) -> tuple[tuple[str, float], ...]:
    """Of digests and scales. Adapters add up, so their order does not count."""
    return tuple(sorted(active))
