"""The loss log: a CSV file with a row for each step, which also marks the output as in use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import astuple, fields
from pathlib import Path
from typing import BinaryIO

from ferrule import system
from ferrule.errors import InputError
from ferrule.train.results import Step
from ferrule.weights.replacing import writing


class Log:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file

    def restart(self, history: Iterable[Step]) -> None:
        """A killed run's log is ahead of its checkpoint, so it is written anew from that."""
        with writing(self._path):
            self._file.truncate(0)
        header = ",".join(field.name for field in fields(Step))
        self._write("".join([header, "\n", *map(_row, history)]))

    def add(self, step: Step) -> None:
        self._write(_row(step))

    def _write(self, text: str) -> None:
        with writing(self._path):
            self._file.write(text.encode())
            self._file.flush()


@contextlib.contextmanager
def open_log(path: Path) -> Iterator[Log]:
    """What the file holds stays until `restart`, so a run that is refused changes nothing."""
    with writing(path):
        file = path.open("ab")
    with contextlib.ExitStack() as held:
        held.callback(_close, file)
        try:
            held.enter_context(system.locked(file, wait=False))
        except BlockingIOError:
            raise InputError(
                f"Another run is writing {path}. Wait for it, or choose another out."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks.
        try:
            yield Log(path, file)
        finally:
            with contextlib.suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()


def _close(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # A write that failed has been reported already.
        file.close()


def _row(step: Step) -> str:
    return ",".join("" if value is None else repr(value) for value in astuple(step)) + "\n"
