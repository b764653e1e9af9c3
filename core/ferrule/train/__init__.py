"""Fine-tuning: LoRA adapters on a model as it is stored."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ferrule.train.results import Step, Trained

__all__ = ["Step", "Trained", "finetune"]


def finetune(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    out: str | os.PathLike[str],
    backend: str = "auto",
    *,
    on_step: Callable[[Step], object] | None = None,
    **options: Any,
) -> Trained:
    """Trains an adapter for `model` on a JSONL file or on dicts, and writes it to `out`.

    `on_step` is called after each step. If it raises, the run is saved first, and can be resumed.
    """
    from ferrule.train.launch import launch  # Every command imports this package, for its flags.

    return launch(model, data, out, str(backend), on_step, options)
