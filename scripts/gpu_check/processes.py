"""Runs all that touches a driver in other processes, which may then hang or crash."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.gpu_check import ROOT

CORES = len(os.sched_getaffinity(0))

_MARK = "@record "
_DYING_SECONDS = 2
"""A process that is stuck in a driver outlives even SIGKILL."""


def emit(**record: object) -> None:
    """Called by a job. What it has emitted counts even if it dies later."""
    os.write(1, f"\n{_MARK}{json.dumps(record)}\n".encode())


@dataclass(frozen=True)
class Finished:
    problem: str
    """Empty if it exited with 0."""
    records: list[dict[str, Any]]
    log: str

    @property
    def merged(self) -> dict[str, Any]:
        return {key: value for record in self.records for key, value in record.items()}


class Processes:
    def __init__(self) -> None:
        self.python = [sys.executable]
        self.environment = dict(os.environ)
        self._running: set[int] = set()
        self._lock = threading.Lock()
        self._stopped = False

    def job(
        self, name: str, *arguments: object, deadline: float, under: Sequence[str] = ()
    ) -> Finished:
        module = f"scripts.gpu_check.jobs.{name}"
        return self.run(*under, *self.python, "-m", module, *arguments, deadline=deadline)

    def run(self, *command: object, deadline: float) -> Finished:
        """`deadline` is on the clock of `time.monotonic`."""
        with tempfile.TemporaryFile("a+", errors="replace") as output:
            problem = self._wait([*map(str, command)], output.fileno(), deadline)
            output.seek(0)
            records, log = [], []
            for line in filter(str.strip, output):
                if line.startswith(_MARK) and line.endswith("}\n"):
                    records.append(json.loads(line.removeprefix(_MARK)))
                else:
                    log.append(line)
        return Finished(problem, records, "".join(log))

    def prepend(self, variable: str, *folders: Path) -> None:
        paths = [*map(str, folders), self.environment.get(variable)]
        self.environment[variable] = os.pathsep.join(filter(None, paths))

    def stop(self) -> None:
        """Ends what is running, and starts no more."""
        with self._lock:
            self._stopped = True
            for group in self._running:
                _kill(group)

    def _wait(self, command: list[str], output: int, deadline: float) -> str:
        with self._lock:
            if self._stopped or time.monotonic() >= deadline:
                return "had no time left"
            try:
                process = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=self.environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                return f"could not start: {error}"
            self._running.add(process.pid)
        try:
            status = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return "ran past its deadline"
        finally:
            with self._lock:
                _kill(process.pid)
                self._running.remove(process.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_DYING_SECONDS)
        if status < 0:
            return f"died of signal {-status} ({signal.strsignal(-status)})"
        return f"exited with {status}" if status else ""


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
