"""A run's progress on standard error: a bar at a terminal, and lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from ferrule.train.results import Step

_LINE_SECONDS = 10.0
_RECENT_STEPS = 50


class Display:
    def __init__(self, shown: bool) -> None:
        self._shown = shown and sys.stderr is not None
        self._bar: Progress | None = None
        self._steps = 0
        self._marks: deque[tuple[float, int]] = deque(maxlen=_RECENT_STEPS)
        """The time after each recent step, and the tokens run until then."""
        self._last_line = -_LINE_SECONDS

    def note(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(text, soft_wrap=True)
        elif self._shown:
            with contextlib.suppress(OSError):  # Losing the reader is no reason to lose the run.
                print(text, file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def running(self, done: int, steps: int) -> Iterator[None]:
        self._steps = steps
        self._marks.append((time.monotonic(), 0))
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        if self._shown and sys.stderr.isatty() and not console.is_dumb_terminal:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            self._bar = Progress(
                BarColumn(20), text, console=console, refresh_per_second=2, redirect_stdout=False
            )
            self._bar.add_task(f"step {done}/{steps}", total=steps, completed=done)
            self._bar.start()
        try:
            yield
        finally:
            bar, self._bar = self._bar, None
            if bar:
                with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
                    bar.stop()

    def step(self, step: Step, tokens: int) -> None:
        now, total = time.monotonic(), self._marks[-1][1] + tokens
        then, before = self._marks[0]
        left = timedelta(seconds=round((self._steps - step.step) * (now - then) / len(self._marks)))
        self._marks.append((now, total))
        text = (
            f"step {step.step}/{self._steps}  loss {step.loss:.4f}  "
            f"{(total - before) / (now - then):,.0f} tokens/s  {left} left"
        )
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=step.step, description=text)
        elif now - self._last_line >= _LINE_SECONDS or step.step == self._steps:
            self._last_line = now
            self.note(text)
        if step.val_loss is not None:
            self.note(f"step {step.step}/{self._steps}  validation loss {step.val_loss:.4f}")
