"""The files that a run writes, and what they may replace."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ferrule.convert.destination import check_destination
from ferrule.errors import InputError, ModelError
from ferrule.train.options import TrainingOptions
from ferrule.train.snapshot import Snapshot, read_snapshot
from ferrule.weights import read_metadata
from ferrule.weights.replacing import check_writable


class Outputs(NamedTuple):
    adapter: Path
    checkpoint: Path
    log: Path
    curve: Path

    def earlier_run(self, options: TrainingOptions) -> Snapshot | None:
        """The one to resume. It refuses to replace one, or an adapter, unasked."""
        path = self.checkpoint
        if options.resume and not path.exists():
            raise InputError(
                f"There is no {path} to resume from. Give the same out as before, or start "
                "without resume."
            )
        if options.overwrite:
            return None
        if not path.exists():
            if self.adapter.exists() and self.adapter.stat().st_size:
                raise InputError(
                    f"{self.adapter} exists. Choose another out, or replace it with overwrite."
                )
            return None
        saved = read_snapshot(path)
        if not options.resume:
            raise InputError(
                f"{path} holds a run that stopped at step {len(saved.history):,} of "
                f"{saved.steps:,}. Go on with resume, or start again with overwrite."
            )
        return saved


def as_path(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise InputError(f"{name} must name a file, not {value!r:.80}.")
    # Unlike Path.expanduser, this leaves an unknown user's name alone and does not raise.
    return Path(os.path.expanduser(value))  # noqa: PTH111


def check_outputs(out: object, inputs: Iterable[Path]) -> Outputs:
    given = as_path(out, "out")
    try:
        # Absolute, since a callback may change the working folder during the run.
        adapter = check_destination(str(given)).absolute()
        beside = map(adapter.with_suffix, (".checkpoint", ".loss.csv", ".loss.svg"))
        outputs, sources = Outputs(adapter, *beside), [path for path in inputs if path.exists()]
        for path in filter(Path.exists, map(check_writable, outputs)):
            if any(map(path.samefile, sources)):
                raise InputError(f"Cannot write {path}: the run reads it. Choose another out.")
        if adapter.exists() and adapter.stat().st_size and not _is_adapter(adapter):
            raise InputError(
                f"{adapter} exists and is no adapter. Remove it, or choose another out."
            )
    except OSError as error:
        raise InputError(f"Cannot use {error.filename or given}: {error.strerror}.") from None
    return outputs


def _is_adapter(path: Path) -> bool:
    try:
        return read_metadata(path).get("general.type") == "adapter"
    except ModelError:
        return False
