"""What each step trains on, and how fast. Both follow from its number, for resuming."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from ferrule.errors import InputError
from ferrule.train.options import MAX_STEPS, TrainingOptions

_EPOCHS, _FEWEST_STEPS = 3, 60
"""Three passes over a handful of examples are too few updates to learn them."""


class Schedule:
    """For `count` examples. Steps are counted from 0 here."""

    def __init__(self, options: TrainingOptions, count: int) -> None:
        self._options, self._count = options, count
        self.per_epoch = -(-count // options.batch_size)
        usual = max(_EPOCHS * self.per_epoch, _FEWEST_STEPS)
        self.steps = options.steps or (options.epochs or 0) * self.per_epoch or usual
        if self.steps > MAX_STEPS:
            raise InputError(
                f"The run would take {self.steps:,} steps, and the limit is {MAX_STEPS:,}. "
                "Lower epochs, or raise batch_size."
            )

    def batch(self, step: int) -> list[int]:
        """The last of an epoch may be smaller."""
        options, (epoch, index) = self._options, divmod(step, self.per_epoch)
        count, size = self._count, options.batch_size
        order = shuffled(count, options.seed, 1 + epoch) if options.shuffle else range(count)
        return list(order[index * size : (index + 1) * size])

    def lr(self, step: int) -> float:
        options, warmup = self._options, self._options.warmup_steps
        if step < warmup:
            return options.lr * step / warmup
        if options.schedule == "constant":
            return options.lr
        share = (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2
        return options.min_lr + (options.lr - options.min_lr) * share


@lru_cache(maxsize=1)
def shuffled(count: int, seed: int, stream: int) -> tuple[int, ...]:
    """From raw bits, which NumPy keeps the same between versions, as it does not its shuffles."""
    keys = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=[stream])).random_raw(count)
    return tuple(np.argsort(keys, kind="stable").tolist())
