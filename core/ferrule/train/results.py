"""What a run tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ferrule.scheduler import Placement


@dataclass(frozen=True)
class Step:
    """One row of the log. It has no times, so that a resumed run's log is an unbroken run's."""

    step: int
    """Counted from 1."""
    loss: float
    """The mean over the batch's scored tokens, before the update."""
    lr: float
    gradient_norm: float
    """Before clipping."""
    tokens: int
    """How many were scored."""
    val_loss: float | None = None
    """After the update, at the steps where it is measured."""


@dataclass(frozen=True)
class Trained:
    adapter: Path
    history: tuple[Step, ...] = field(repr=False)
    """Every step, those before a resumption too."""
    placement: Placement = field(repr=False)
