"""Takes a run's steps, and keeps its log, curve and checkpoint."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

from ferrule.errors import InputError
from ferrule.train.curve import draw_curve
from ferrule.train.dataset import Dataset
from ferrule.train.display import Display
from ferrule.train.learner import Learner
from ferrule.train.log import Log
from ferrule.train.options import TrainingOptions
from ferrule.train.outputs import Outputs
from ferrule.train.results import Step
from ferrule.train.schedule import Schedule
from ferrule.train.signals import Interrupted, Signals
from ferrule.train.snapshot import Snapshot, write_snapshot
from ferrule.weights.replacing import replacing


@dataclass
class Loop:
    learner: Learner
    dataset: Dataset
    schedule: Schedule
    options: TrainingOptions
    origin: Snapshot
    """Where the run stands at first. The learner already has its state."""
    outputs: Outputs
    log: Log
    display: Display
    signals: Signals
    on_step: Callable[[Step], object] | None

    def __post_init__(self) -> None:
        self.history = list(self.origin.history)
        self._saved_step, self._saved_time = len(self.history), time.monotonic()

    def run(self, write_adapter: Callable[[], None]) -> bool:
        """Whether it came to the end. If not, a signal has stopped it."""
        try:
            self._pick_up()
            with self.display.running(len(self.history), self.schedule.steps):
                while len(self.history) < self.schedule.steps:
                    self._step()
        except Interrupted:
            self._stop()
            return False
        self._probe()
        try:
            write_adapter()  # First, since a disk may have no room for both.
        finally:
            try:
                self._write()
            except InputError as error:
                warnings.warn(f"The run cannot be resumed from its end. {error}", stacklevel=4)
        return True

    def _pick_up(self) -> None:
        """The last run may have been stopped while validating, or have validated as its end."""
        if self.history:
            if self.origin.finished and not self._validates():
                self.history[-1] = replace(self.history[-1], val_loss=None)
            self._validate()
        self.log.restart(self.history)

    def _step(self) -> None:
        self.signals.check()
        done = len(self.history)
        batch = [self.dataset.training[index] for index in self.schedule.batch(done)]
        lr = self.schedule.lr(done)
        loss, scored, norm = self.learner.step(batch, lr, lambda _: self.signals.check())
        self._require_finite(loss, f"The loss of step {done + 1}")
        self._require_finite(norm, f"The gradient of step {done + 1}")
        self.history.append(Step(done + 1, float(loss), lr, float(norm), int(scored)))
        self._validate()
        step = self.history[-1]
        try:
            self.log.add(step)
            self.display.step(step, sum(len(example.tokens) - 1 for example in batch))
            if self.on_step:
                self.on_step(step)
        except BaseException:
            self._stop()
            raise
        every, minutes = self.options.save_every, self.options.save_minutes
        overdue = minutes and time.monotonic() - self._saved_time >= 60 * minutes
        if step.step < self.schedule.steps and (overdue or (every and step.step % every == 0)):
            self._save()

    def _validates(self) -> bool:
        done, every = len(self.history), self.options.eval_every
        due = done == self.schedule.steps or (every and done % every == 0)
        return bool(self.dataset.validation and due)

    def _validate(self) -> None:
        last = self.history[-1]
        if self._validates() and last.val_loss is None:
            loss = self.learner.loss(self.dataset.validation, lambda _: self.signals.check())
            self._require_finite(loss, f"The validation loss after step {last.step}")
            self.history[-1] = replace(last, val_loss=float(loss))

    def _stop(self) -> None:
        if not (done := len(self.history)):
            self.display.note("Stopped before the first step, so there is nothing to resume.")
            return
        if done > self._saved_step:
            self._save()
        self.display.note(
            f"Stopped after step {done:,}. The same run with resume goes on from "
            f"{self.outputs.checkpoint}."
        )

    def _save(self) -> None:
        self._probe()
        self._write()

    def _probe(self) -> None:
        """A ruinous update shows only in the next loss, and must not replace a good checkpoint."""
        probe = min(self.dataset.training, key=lambda example: len(example.tokens))
        self._require_finite(self.learner.loss([probe]), f"The loss after step {len(self.history)}")

    def _write(self) -> None:
        state, steps = self.learner.state(), self.schedule.steps
        snapshot = replace(self.origin, steps=steps, history=self.history, state=state)
        write_snapshot(self.outputs.checkpoint, snapshot)
        self._saved_step, self._saved_time = len(self.history), time.monotonic()
        self._draw()

    def _draw(self) -> None:
        picture = draw_curve(self.history, self.outputs.adapter.name).encode()
        with replacing(self.outputs.curve, len(picture)) as file:
            file.write(picture)

    def _require_finite(self, value: float, what: str) -> None:
        if math.isfinite(value):
            return
        if not self.history:
            raise InputError(
                f"{what} is {value}, before any update. Check that the model runs, and that "
                "alpha is not far above rank."
            )
        self._draw()
        kept = f" {self.outputs.checkpoint} still holds step {self._saved_step:,}."
        raise InputError(
            f"{what} is {value}: training has diverged, and no adapter was written."
            f"{kept if self._saved_step else ''} Start again with a lower lr than "
            f"{self.options.lr:g}, or with warmup_steps."
        )
