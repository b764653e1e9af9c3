"""What must be the same for a run to go on from a checkpoint."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ferrule.errors import InputError
from ferrule.train.dataset import Dataset
from ferrule.train.options import TrainingOptions
from ferrule.train.snapshot import Snapshot
from ferrule.weights import Checkpoint

_HOW_IT_RUNS = "micro_batch", "offload", "recompute"
"""These change a step's memory and rounding only, and a run that ran out of memory needs them."""
_PACE = "lr", "schedule", "warmup_steps", "min_lr", "batch_size", "shuffle"
_SHAPING = "context", "train_on_prompt", "val_split"
"""These matter only if they give other examples."""


def describe(model: Checkpoint, dataset: Dataset, options: TrainingOptions) -> dict[str, Any]:
    recipe = {k: v for k, v in asdict(options.recipe(0)).items() if k not in _HOW_IT_RUNS}
    identity = {
        "model": model.digest(),
        "model_name": model.path.name,
        "data": dataset.digest(),
        "options": recipe | {name: getattr(options, name) for name in _PACE},
        "shaping": {name: getattr(options, name) for name in _SHAPING},
    }
    return dict(json.loads(json.dumps(identity)))  # As it will be read back.


def check_same_run(saved: Snapshot, identity: dict[str, Any], steps: int, path: Path) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(
            f"{path} was made with {difference}. Resume it as it was started, or start again "
            "with overwrite."
        )

    then = saved.identity
    if then["model"] != identity["model"]:
        raise refuse(f"another model, which was called {then['model_name']!r}")
    other_data = then["data"] != identity["data"]
    changes = [
        f"{name}={then[group].get(name)!r} (now {value!r})"
        for group in (("options", "shaping") if other_data else ("options",))
        for name, value in identity[group].items()
        if then[group].get(name) != value
    ]
    if changes:
        raise refuse(", ".join(changes))
    if other_data:
        raise refuse("other data, or another tokenizer or chat template")
    if steps != saved.steps and identity["options"]["schedule"] == "cosine":
        raise refuse(f"steps={saved.steps} (now {steps}), which a cosine schedule depends on")
    if steps < len(saved.history):
        raise InputError(
            f"{path} is already at step {len(saved.history):,}, and the run is to end at "
            f"{steps:,}. Raise steps or epochs."
        )
