"""The options of a run, checked where they enter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ferrule.engine import check
from ferrule.engine.options import MAX_CONTEXT, LoadOptions, parse, refuse_unknown
from ferrule.errors import InputError
from ferrule.train.recipe import OPTIMIZERS, Recipe

LOAD_OPTIONS = (
    "threads",
    "strict",
    "deterministic",
    "devices",
    "tensor_split",
    "gpu_layers",
    "n_cpu_moe",
    "quantize",
    "progress",
)
SCHEDULES = "constant", "cosine"
MAX_STEPS = 10**6
"""A checkpoint holds the log as one string, and a longer one might be too long to read back."""
MAX_RANK = 1024


@dataclass(frozen=True)
class TrainingOptions:
    steps: int | None = None
    epochs: int | None = None
    batch_size: int = 8
    shuffle: bool = True
    seed: int = Recipe.seed
    context: int | None = None
    train_on_prompt: bool = False
    val_split: float | None = None
    eval_every: int = 100
    rank: int = Recipe.rank
    alpha: float | None = None
    targets: Sequence[str] | None = None
    freeze_layers: int = Recipe.freeze_layers
    lr: float = 5e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    min_lr: float = 0.0
    optimizer: str = Recipe.optimizer
    betas: Sequence[float] = Recipe.betas
    eps: float = Recipe.eps
    weight_decay: float = Recipe.weight_decay
    clip: float = Recipe.clip
    micro_batch: int | None = None
    offload: bool = Recipe.offload
    recompute: bool | None = Recipe.recompute
    save_every: int = 0
    save_minutes: float = 5.0
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name in ("steps", "epochs"):
            check.integer(self, name, 1, MAX_STEPS, optional=True)
        for name in ("eval_every", "save_every", "warmup_steps", "freeze_layers"):
            check.integer(self, name, 0, MAX_STEPS)
        check.integer(self, "batch_size", 1, 1 << 20)
        check.integer(self, "seed", 0)
        check.integer(self, "rank", 1, MAX_RANK)
        check.integer(self, "context", 4, MAX_CONTEXT, optional=True)
        check.integer(self, "micro_batch", 1, MAX_CONTEXT, optional=True)
        check.flags(self, "shuffle", "train_on_prompt", "offload", "resume", "overwrite")
        if self.recompute is not None:
            check.flags(self, "recompute")
        check.choice(self, "schedule", SCHEDULES)
        check.choice(self, "optimizer", OPTIMIZERS)
        check.number(self, "lr", 1e-30, 1e30)
        check.number(self, "min_lr", 0, self.lr)
        check.number(self, "eps", 1e-30, 1)
        for name in ("weight_decay", "clip", "save_minutes"):
            check.number(self, name, 0, 1e30)
        if self.alpha is not None:
            check.number(self, "alpha", 1e-6, 1e6)
        if self.val_split is not None:
            check.require(
                _is_fraction(self.val_split), "val_split", self.val_split, "from 0 to below 1"
            )
            check.number(self, "val_split", 0, 1)
        pair = "two numbers from 0 to below 1"
        check.listed(self, "betas", _is_fraction, float, pair)
        check.require(len(self.betas or ()) == 2, "betas", self.betas, pair)
        check.listed(
            self, "targets", _is_word, str, "a list of parts of tensors' names, such as attn_q"
        )
        for one, other in (("steps", "epochs"), ("resume", "overwrite")):
            if getattr(self, one) and getattr(self, other):
                raise InputError(f"Give {one} or {other}, not both.")
        if self.min_lr and self.schedule != "cosine":
            raise InputError("min_lr is where a cosine ends, so it needs schedule='cosine'.")

    def recipe(self, micro_batch: int) -> Recipe:
        values = {field.name: getattr(self, field.name) for field in fields(Recipe)}
        values.update(
            alpha=self.alpha or float(self.rank),
            targets=tuple(sorted(set(self.targets or ()))),
            micro_batch=micro_batch,
        )
        return Recipe(**values)


def split_options(given: Mapping[str, Any]) -> tuple[TrainingOptions, LoadOptions]:
    own = [field.name for field in fields(TrainingOptions)]
    refuse_unknown(given, [*own, *LOAD_OPTIONS])
    return (
        parse(TrainingOptions, {name: given.get(name) for name in own}),
        parse(LoadOptions, {name: given.get(name) for name in LOAD_OPTIONS}),
    )


def _is_fraction(value: object) -> bool:
    return check.within(value, 0, 1) and value != 1


def _is_word(value: object) -> bool:
    return isinstance(value, str) and bool(value)
